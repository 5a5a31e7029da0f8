"""Which workers a program's gang should count on, while long tasks occupy some of them."""

from __future__ import annotations

from collections.abc import Mapping

LONG_TASK_SECONDS = 1.0  # A task that has run for this long is no longer expected to end at any moment.


def worth_waiting_for(occupied: Mapping[str, float], wanted: int, fewest: int) -> list[str]:
    """The workers from which to choose `wanted` members, given the seconds for which each has had no free thread.

    If too few are free, the gang at first waits for all. It makes do with the free ones, down to `fewest`, once the
    others have been occupied for long enough. The more workers it would lose, the longer it waits.
    """
    free = [address for address, seconds in occupied.items() if seconds < LONG_TASK_SECONDS]
    if len(free) >= min(wanted, len(occupied)):
        return free
    shortest = min(seconds for seconds in occupied.values() if seconds >= LONG_TASK_SECONDS)
    if len(free) >= max(fewest, 1) and shortest >= LONG_TASK_SECONDS * wanted / (2 * len(free)):
        return free
    return list(occupied)
