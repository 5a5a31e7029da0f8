# The pion's mass in quenched lattice QCD, from an ensemble that is generated on the spot.
hpcflow: 1

params:
  dims: [8, 8, 8, 24]
  beta: 5.7
  kappa: 0.16
  thermalisation: 80          # Sweeps, each one of heatbath and four of overrelaxation
  separation: 20
  window: [4, 9]

sweep:
  seed: {range: [0, 20]}      # Each configuration branches off the thermalised field with its own seed.

steps:
  thermalised: {op: qcd.generate, dims: $dims, seed: 0, start: weak, beta: $beta, sweeps: $thermalisation}
  gauge: {op: qcd.generate, start: $thermalised, seed: $seed, beta: $beta, sweeps: $separation}
  plaquette: {op: qcd.plaquette, gauge: $gauge}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 0], smear: {width: 3.0, steps: 30}}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: $kappa}
  pion: {op: qcd.meson, quark: $quark, gamma: g5}

  mean_plaquette: {op: stats.mean, values: $plaquette.mean, over: seed}
  correlator: {op: stats.mean, values: $pion, over: seed}
  mass: {op: stats.fit, correlator: $pion, over: seed, window: $window}

outputs:
  plaquette.json: $mean_plaquette
  correlator.csv: $correlator
  pion_mass.json: $mass
  pion_mass.png: $mass
