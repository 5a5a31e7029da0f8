"""One round of decisions, and the passing of time."""

from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.rules.dispatch.assignment import dispatch, watch
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.state.bookkeeping import Board

TICK = 0.1  # seconds
RATE_WINDOW = 1.0  # seconds over which a flop rate is taken


def decide(board: Board) -> None:
    """Call it after anything has happened."""
    if board.finishing:
        lifecycle.close_drained(board)
    if board.unbalanced:
        rebalance(board)
    dispatch(board)


def tick(board: Board) -> None:
    """Call it every `TICK`, and then `decide`."""
    now = board.now()
    for context in board.contexts.values():
        counters, (then, flops) = context.counters, context.appetite.sample
        counters.idle_seconds += (now - board.ticked_at) * sum(not (w.sent or w.gang) for w in context.workers)
        # While a long task runs, the last rate stands.
        if now - then >= RATE_WINDOW and (counters.finished_flops > flops or not board.busy(context)):
            counters.flop_rate = (counters.finished_flops - flops) / (now - then)
            context.appetite.sample = now, counters.finished_flops
    watch(board, punctual=now - board.ticked_at < 1.5 * TICK)
    board.ticked_at, board.unbalanced = now, True
    _forgive(board)


def _forgive(board: Board, most: float = 30.0) -> None:
    """A context that could not use its share is owed at most `most` seconds of worker time, not hours."""
    busy = [context for context in board.contexts.values() if board.busy(context)]
    ahead = {context.rank: context.clock for context in sorted(busy, key=lambda context: context.clock)}
    for context in busy:
        context.clock = max(context.clock, ahead[context.rank] - most / context.weight)
