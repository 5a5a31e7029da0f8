# The scales t0 and w0 of a quenched ensemble from the Wilson flow, and from them the lattice spacing.
hpcflow: 1

params:
  dims: [10, 10, 10, 10]
  beta: 5.8
  thermalisation: 100         # Sweeps, each one of heatbath and four of overrelaxation
  separation: 15
  flow_time: 2.2              # Somewhat beyond t0 and w0^2

sweep:
  n: {range: [0, 30]}         # The configurations of one Markov chain

steps:
  thermalised: {op: qcd.generate, dims: $dims, seed: 1, start: hot, beta: $beta, sweeps: $thermalisation}
  gauge: {op: qcd.generate, start: {previous: $gauge, along: n, first: $thermalised}, beta: $beta, sweeps: $separation}
  flow: {op: qcd.flow, gauge: $gauge, time: $flow_time}

  scales: {op: qcd.scales, flow: $flow, over: n}
  # In femtometres, given that sqrt(t0) is 0.167 fm without quarks.
  spacing: {op: stats.derive, formula: "0.167 / sqrt(t0)", with: {t0: $scales.t0}}

outputs:
  scales.json: {t0: $scales.t0, w0: $scales.w0, spacing: $spacing}
  flow.csv: {time: $flow.time, energy: $flow.energy, charge: $flow.charge}
  scales.png: $scales
