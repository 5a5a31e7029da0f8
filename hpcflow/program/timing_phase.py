"""Timing a stretch of a program from inside it."""

import time

from hpcflow.program.phases import Block


def clock(block: Block, start: float = 0.0) -> float:
    """A phase that waits for the block's device, and makes the time since `start`."""
    block.device.synchronize()
    return time.perf_counter() - start
