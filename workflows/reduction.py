"""The kernel of reduction.yaml."""

from hpcflow.kernel import Var, loop, when


def sum_of_squares(thread, x, n, total):
    """Each thread sums its share, each block its threads, and the first thread the blocks."""
    block, share = thread.inner, Var(0.0)
    for i in thread.partition(n):
        share += x[i] * x[i]

    in_block = block.storage()
    in_block[block.rank] = share
    left = block.size
    while left > 1:
        half = (left + 1) // 2
        block.sync()
        with when(block.rank + half < left):
            in_block[block.rank] += in_block[block.rank + half]
        left = half

    by_block = thread.storage()
    with when(block.rank == 0):
        by_block[thread.index()] = in_block[0]
    thread.sync()
    with when(thread.rank == 0):
        for k in loop(thread.width()):
            total[0] += by_block[k]
