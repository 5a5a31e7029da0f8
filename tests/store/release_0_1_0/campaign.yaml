# The store beside this file holds what release 0.1.0 made of it. The steps named paused_* were stopped at a checkpoint.
hpcflow: 1
sweep:
  scale: [1, 2.5]
steps:
  gauge: {op: qcd.generate, dims: [2, 2, 2, 4], seed: 1, beta: 5.7, sweeps: 2, blocks: [1, 1, 1, 2]}
  stout: {op: qcd.stout, gauge: $gauge, rho: 0.1}
  plaquette: {op: qcd.plaquette, gauge: $stout}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 1]}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.11, csw: 1.0, keep: true}
  pion: {op: qcd.meson, quark: $quark}
  nucleon: {op: qcd.nucleon, quark: $quark}
  noise: {op: array.random, shape: [4, 4], seed: 2, blocks: [2, 1]}
  loaded: {op: array.load, path: matrix.npy}
  padded: {op: halo.reflect, array: $noise, shadow: 1, periodic: true}
  heat: {op: stencil.evolve, fields: {u: $noise}, update: u += 0.1 * laplace(u), steps: 3}
  product: {op: tensor.contract, spec: "ij,jk->ik", operands: [$noise, $loaded]}
  norm: {op: tensor.equations, tensors: {A: $product}, statements: ["e = A[i,j] * A[i,j]"]}
  chain: {op: chem.hubbard, sites: 4, u: 2}
  mp2: {op: chem.mp2, integrals: $chain}
  ccsd: {op: chem.ccsd, integrals: $chain}
  mean: {op: stats.mean, values: $loaded}
  own: {op: python, call: "own.py:scaled", with: {values: $loaded, factor: $scale}}
  echo: {op: shell, run: [echo, $scale]}
  paused_chain: {op: qcd.generate, dims: [2, 2, 2, 2], seed: 3, beta: 5.7, sweeps: 40}
  paused_plaquette: {op: qcd.plaquette, gauge: $paused_chain}
  paused_quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.12}
  paused_pion: {op: qcd.meson, quark: $paused_quark}
  paused_heat: {op: stencil.evolve, fields: {u: $noise}, update: u += 0.01 * laplace(u), steps: 200, snapshots: {film: {every: 10}}}
outputs:
  numbers.json:
    plaquette: $plaquette.mean
    pion: $(real(pion))
    nucleon: $(real(nucleon))
    heat: $heat.u
    norm: $norm.e
    mp2: $mp2.energy
    ccsd: $ccsd.energy
    paused_plaquette: $paused_plaquette.mean
    paused_pion: $(real(paused_pion))
    paused_heat: $paused_heat.u
    paused_film: $paused_heat.film
