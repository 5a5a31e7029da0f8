# Heat spreading from a hot spot through a plate with a poorly conducting wall, until it has nearly evened out.
hpcflow: 1

params:
  size: 128
  wall: 0.02                  # The wall's diffusivity, as a fraction of the plate's
  spread: 0.02                # Stop when the hottest and the coldest cell are this close.

steps:
  plate:
    op: stencil.evolve
    shape: [$size, $size]
    fields:
      u:
        init: exp(-((i - size / 2)**2 + (j - size / 4)**2) / (size / 8)**2)
        boundary: symmetric   # No heat crosses the edges.
      d:
        init: 0.24 * where(abs(j - size / 2) < 3 and i > size / 4, wall, 1)
        boundary: edge
    update:
      # The flow to the next cell on each axis, which the poorer conductor limits.
      - down = min(d, d[1, 0]) * (u - u[1, 0])
      - right = min(d, d[0, 1]) * (u - u[0, 1])
      - u = u + down[-1, 0] - down + right[0, -1] - right
    reduce: {mean: mean(u), range: max(u) - min(u)}
    until: range < spread
    every: 500
    steps: 200000
    snapshots:
      film: {field: u, every: 2000}

outputs:
  temperature.png: $plate.u
  film.zarr: $plate.film
  summary.json: {steps: $plate.steps, mean: $plate.mean, range: $plate.range}
