# Your own kernel, on a CPU or a GPU: a sum of squares through scratch memory.
hpcflow: 1
params: {n: 1000000, blocks: 2, width: 64}
steps:
  x: {op: array.random, shape: [$n], seed: 1}
  squares:
    op: kernel.launch
    call: "reduction.py:sum_of_squares"
    threads: "con(blocks, con(width, mem(8 * width)), mem(8 * blocks))"
    with: {x: $x, n: $n}
    out: {total: {dtype: float64}}
outputs:
  total.json: $squares.total
