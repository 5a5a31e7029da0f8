# A production campaign: pion, kaon, rho and nucleon energies on an ensemble of gauge files.
#
#   hpcflow run spectrum.yaml --set 'cfg={glob: "/data/ensemble/cfg.{n}.lime"}'
#
# The sources and windows suit 16^3 x 32. A second run computes only the configurations that are new.
hpcflow: 1

params:
  light: 0.123                # Hopping parameters
  strange: 0.120
  csw: 1.0
  smear: {width: 3.0, steps: 30}
  momenta: [[0, 0, 0], [1, 0, 0], [1, 1, 0]]
  meson_window: [6, 12]
  nucleon_window: [4, 8]
  bin: 1
  may_fail: 2                 # So many configurations may be corrupt or fail to converge. The outputs list them.

sweep:
  cfg: {glob: "ensemble/cfg.{n}.lime"}
  site: [[0, 0, 0, 0], [8, 8, 0, 8], [8, 0, 8, 16], [0, 8, 8, 24]]

steps:
  thin: {op: qcd.load, path: $cfg}
  plaquette: {op: qcd.plaquette, gauge: $thin}
  gauge: {op: qcd.stout, gauge: $thin, rho: 0.1, steps: 3}
  source: {op: qcd.source, gauge: $gauge, at: $site, smear: $smear}
  u: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: $light, csw: $csw}
  s: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: $strange, csw: $csw}

  pion_at: {op: qcd.meson, quark: $u, gamma: g5, momentum: $momenta}
  kaon_at: {op: qcd.meson, quark: $u, antiquark: $s, gamma: g5, momentum: $momenta}
  rho_at: {op: qcd.meson, quark: $u, gamma: gi, momentum: $momenta}
  nucleon_at: {op: qcd.nucleon, quark: $u, momentum: $momenta}

  # Sources on one configuration are correlated, so they are averaged before any error is taken.
  pion: {op: stats.mean, values: $pion_at, over: site}
  kaon: {op: stats.mean, values: $kaon_at, over: site}
  rho: {op: stats.mean, values: $rho_at, over: site}
  nucleon: {op: stats.mean, values: $nucleon_at, over: site}

  mean_plaquette: {op: stats.mean, values: $plaquette.mean, over: cfg, bin: $bin, allow_missing: $may_fail}
  pion_fit: &meson_fit
    op: stats.fit
    correlator: $pion.value
    window: $meson_window
    over: cfg
    bin: $bin
    allow_missing: $may_fail
  kaon_fit: {<<: *meson_fit, correlator: $kaon.value}
  rho_fit: {<<: *meson_fit, correlator: $rho.value}
  nucleon_fit: {<<: *meson_fit, correlator: $nucleon.value, window: $nucleon_window, form: exp}

outputs:
  plaquette.json: $mean_plaquette
  pion.json: $pion_fit
  kaon.json: $kaon_fit
  rho.json: $rho_fit
  nucleon.json: $nucleon_fit
  pion.png: $pion_fit
  kaon.png: $kaon_fit
  rho.png: $rho_fit
  nucleon.png: $nucleon_fit
