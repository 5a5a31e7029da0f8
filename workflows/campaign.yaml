# All the parts on one cluster: a lattice ensemble fills it, and urgent work arrives and takes workers from it.
hpcflow: 1

params: {configurations: 6, dims: [8, 8, 8, 16], grid: 160, size: 2500}

sweep:
  seed: {range: [0, $configurations]}

contexts:
  bulk: {workers: {min: 1}}
  urgent: {priority: 10}

steps:
  gauge: {op: qcd.generate, dims: $dims, seed: $seed, start: weak, beta: 5.7, sweeps: 20, context: bulk}
  plaquette: {op: qcd.plaquette, gauge: $gauge, context: bulk}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 0], context: bulk}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.155, context: bulk}
  pion: {op: qcd.meson, quark: $quark, gamma: g5, context: bulk}

  # The urgent steps wait for a number from the ensemble, so they arrive while it is running.
  wave:
    op: stencil.evolve
    context: urgent
    shape: [$grid, $grid, $grid]
    dtype: float32
    fields:
      p: {init: "exp(-((i - grid / 2)**2 + (j - grid / 2)**2 + (k - grid / 2)**2) / 50)", boundary: periodic}
      old: 0
      speed: {init: {from: $plaquette.mean, at: {seed: 1}}}
    update:
      - p, old = 2 * p - old + 0.1 * speed * laplace(p, order=8), p
    reduce: {energy: sum(p * p)}
    steps: 600
  matrix: {op: array.random, shape: [$size, $size], seed: 1, context: urgent}
  product:
    op: tensor.contract
    context: urgent
    spec: "ij,jk,ki->i"
    operands: [$matrix, $matrix, $matrix]
    alpha: {from: $plaquette.mean, at: {seed: 3}}

outputs:
  pions.npy: $pion
  energy.npy: $wave.energy
  diagonal.npy: $product
