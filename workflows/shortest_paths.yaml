# All-pairs shortest paths in a random graph, by squaring its matrix of lengths in the min-plus semiring.
hpcflow: 1
params:
  nodes: 400
  density: 0.03
steps:
  draw: {op: array.random, shape: [$nodes, $nodes], seed: 1}
  label: {op: array.random, shape: [$nodes], seed: 2}
  # For your own graph, load a matrix with 0 on its diagonal and .inf where there is no edge: {op: array.load, path: ...}
  graph:
    op: tensor.equations
    tensors: {draw: $draw, label: $label}
    statements:
      - lengths[i,j] = where(label[i] == label[j], 0, where(draw[i,j] < density, draw[i,j] / density, inf))
  paths:
    op: tensor.equations
    tensors: {D: $graph.lengths}
    repeat:
      # Each pass doubles the number of edges that a path may have.
      - shorter[i,j] = min(D[i,k] + D[k,j])
      - improved = sum(shorter[i,j] + 1e-14 * abs(shorter[i,j]) < D[i,j])
      - D = shorter
    until: improved == 0
    max_iterations: 32
    finish:
      - diameter = max(where(D[i,j] < inf, D[i,j], 0))
    results: [D, diameter]
outputs:
  distances.npy: $paths.D
  distances.png: $paths.D
  diameter.json: $paths.diameter
