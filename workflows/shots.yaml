# A seismic survey: acoustic shots in a layered earth, under a free surface, with absorbing sides and bottom.
hpcflow: 1

params:                       # In metres, seconds and hertz
  width: 4000
  depth: 1500
  h: 5.0                      # The grid's spacing. The surface lies h/2 above the first row.
  dt: 0.0006                  # Stable up to 0.55 h over the highest speed
  duration: 1.8
  frequency: 15
  water: {speed: 1500, bottom: 300}
  sediment: {speed: 2400, bottom: 800, dip: 0.08}
  bedrock: {speed: 3600}
  sponge: 400                 # The thickness of the absorbing edges
  source_depth: 15
  receiver_depth: 10

sweep:
  shot_x: [1000, 2000, 3000]

steps:
  shot:
    op: stencil.evolve
    shape: [$(round(depth / h)), $(round(width / h))]
    dtype: float32
    axes:
      i: {name: depth (m), start: $(h / 2), step: $h}
      j: {name: x (m), step: $h}
      n: {name: time (s), step: $dt}
      receiver: {name: receiver x (m), start: $sponge, step: $((width - 2 * sponge) / 320)}
    fields:
      p: {boundary: [[antisymmetric, 0], 0]}
      old: 0
      speed: >-
        where((i + 0.5) * h < water.bottom, water.speed,
        where((i + 0.5) * h < sediment.bottom + sediment.dip * (j * h - width / 2), sediment.speed, bedrock.speed))
      damping: >-
        dt * 12 * sediment.speed / sponge
        * (max(0, sponge - j * h, j * h - (width - sponge), i * h - (depth - sponge)) / sponge)**2
    update:
      # p_tt + 2 (damping / dt) p_t = speed^2 (laplace(p) + source)
      - new = (2 * p - (1 - damping) * old + (speed * dt)**2 * laplace(p, order=8, spacing=h)) / (1 + damping)
      - p, old = new, p
    sources:
      - at: [$(source_depth / h - 0.5), $(shot_x / h)]
        signal: (water.speed * dt / h)**2 * ricker(n * dt - 1.5 / frequency, frequency)
    receivers:
      record:
        at:
          from: [$(receiver_depth / h - 0.5), $(sponge / h)]
          to: [$(receiver_depth / h - 0.5), $((width - sponge) / h)]
          count: 321
    steps: $(round(duration / dt))

outputs:
  records.h5: $shot.record
  record.png: {from: $shot.record, at: {shot_x: 2000}}
  speed.png: {from: $shot.speed, at: {shot_x: 2000}}
