"""The two entry points of the rules: a round of decisions after each event, and a periodic tick."""

from hpcflow.contexts.rules import lifecycle
from hpcflow.contexts.rules.dispatch.assignment import correct_assignments, dispatch
from hpcflow.contexts.rules.resizing.hypervisor import rebalance
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState

TICK = 0.1  # seconds
RATE_WINDOW = 1.0  # A flop rate is averaged over at least this many seconds.


def decide(state: SchedulerState) -> None:
    """Close drained contexts, resize and dispatch, as far as each is needed. Call it after every event."""
    if state.finishing:
        lifecycle.close_drained(state)
    if state.unbalanced:
        rebalance(state)
    dispatch(state)


def tick_seconds(state: SchedulerState) -> float:
    """The time between ticks. Each visits every worker, so a cluster of more than 250 gets fewer."""
    return TICK * min(max(len(state.workers) / 250, 1), 4)


def tick(state: SchedulerState) -> None:
    """Update the rates and idle times, and act on deadlines. Call it every `tick_seconds`, and then `decide`."""
    now = state.now()
    for context in state.contexts.values():
        counters, (then, flops) = context.counters, context.history.rate_sample
        counters.idle_seconds += (now - state.ticked_at) * sum(not (w.sent or w.gang) for w in context.workers)
        # While a long task runs no flops finish, so the last rate is kept.
        if now - then >= RATE_WINDOW and (counters.finished_flops > flops or not state.busy(context)):
            counters.flop_rate = (counters.finished_flops - flops) / (now - then)
            context.history.rate_sample = now, counters.finished_flops
    correct_assignments(state, on_time=now - state.ticked_at < 1.5 * tick_seconds(state))
    state.ticked_at, state.unbalanced = now, True
    _cap_credit(state)


def _cap_credit(state: SchedulerState, most: float = 30.0) -> None:
    """Keep every busy context within `most` seconds of worker time of its furthest peer.

    A context that could not use its share for hours would otherwise shut its peers out for as long.
    """
    busy = [context for context in state.contexts.values() if state.busy(context)]
    ahead = {context.rank: context.virtual_time for context in sorted(busy, key=lambda context: context.virtual_time)}
    for context in busy:
        context.virtual_time = max(context.virtual_time, ahead[context.rank] - most / context.weight)
