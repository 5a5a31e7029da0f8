# The nucleon's axial charge g_A in quenched lattice QCD, on a Markov chain that is generated on the spot.
# The lattice is small and coarse and the quarks are heavy, so this shows the method, and not nature's 1.27.
hpcflow: 1

params:
  dims: [8, 8, 8, 16]
  beta: 5.7
  kappa: 0.155
  thermalisation: 80          # Sweeps, each one of heatbath and four of overrelaxation
  spacing: 10                 # Sweeps between two configurations
  smearing: {width: 3.0, steps: 16}
  separation: 6               # From the source to the sink
  window: [2, 4]

sweep:
  n: {range: [0, 24]}

steps:
  thermalised: {op: qcd.generate, dims: $dims, seed: 1, start: weak, beta: $beta, sweeps: $thermalisation}
  gauge: {op: qcd.generate, start: {previous: $gauge, along: n, first: $thermalised}, beta: $beta, sweeps: $spacing}

  source: {op: qcd.source, gauge: $gauge, smear: $smearing}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: $kappa}
  smeared: {op: qcd.smear, gauge: $gauge, quark: $quark, width: $smearing.width, steps: $smearing.steps}
  two_point: {op: qcd.baryon, quarks: $smeared, hadron: proton, projector: mixed}

  # The projector `mixed` keeps the proton with spin up along z, so one solve a flavour gives both charges.
  u_sink: &sink
    op: qcd.sequential_source
    quarks: $quark
    hadron: proton
    flavour: u
    separation: $separation
    projector: mixed
    smear: $smearing
    gauge: $gauge
  d_sink: {<<: *sink, flavour: d}
  u_backward: {op: qcd.propagator, gauge: $gauge, source: $u_sink, kappa: $kappa}
  d_backward: {op: qcd.propagator, gauge: $gauge, source: $d_sink, kappa: $kappa}
  u: {op: qcd.three_point, forward: $quark, backward: $u_backward, current: [ig5gz, gt, conserved_t], gauge: $gauge}
  d: {op: qcd.three_point, forward: $quark, backward: $d_backward, current: [ig5gz, gt, conserved_t], gauge: $gauge}

  # The bare charges of u - d, at each time of the current: axial, vector, and the conserved one, which is 1.
  bare:
    op: stats.derive
    formula: (u - d) / two_point[separation]
    with: {u: $u, d: $d, two_point: $two_point}
    over: n
  # The local vector charge is 1 / Z_V, and Z_A is close to Z_V.
  ratio:
    op: stats.derive
    formula: bare[0, range(separation + 1)] / bare[1, separation // 2]
    with: {bare: $bare}
  g_A: {op: stats.fit, correlator: $ratio, form: constant, window: $window}

outputs:
  bare_charges.csv: $bare
  axial_charge.json: $g_A
  axial_charge.png: $g_A
