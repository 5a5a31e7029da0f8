# The Himeno benchmark: Jacobi iteration on a pressure equation, with the 19-point stencil and all its coefficient arrays.
hpcflow: 1

params:
  shape: [64, 64, 128]        # Size S. M is [128, 128, 256], and L is [256, 256, 512].
  dtype: float32
  omega: 0.8
  iterations: 3

steps:
  jacobi:
    op: stencil.evolve
    shape: $shape
    dtype: $dtype
    fields:
      p: i**2 / (shape[0] - 1)**2
      a0: 1
      a1: 1
      a2: 1
      a3: 1 / 6
      b0: 0
      b1: 0
      b2: 0
      c0: 1
      c1: 1
      c2: 1
      wrk1: 0
      bnd: 1
    interior: true
    update:
      - >-
        s0 = a0 * p[1,0,0] + a1 * p[0,1,0] + a2 * p[0,0,1]
        + b0 * (p[1,1,0] - p[1,-1,0] - p[-1,1,0] + p[-1,-1,0])
        + b1 * (p[0,1,1] - p[0,-1,1] - p[0,1,-1] + p[0,-1,-1])
        + b2 * (p[1,0,1] - p[-1,0,1] - p[1,0,-1] + p[-1,0,-1])
        + c0 * p[-1,0,0] + c1 * p[0,-1,0] + c2 * p[0,0,-1] + wrk1
      - ss = (s0 * a3 - p) * bnd
      - p = p + omega * ss
    reduce: {gosa: sum(ss * ss)}
    steps: $iterations

outputs:
  gosa.json: $jacobi.gosa
