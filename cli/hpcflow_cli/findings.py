"""One row of the doctor's table."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    """The outcome of one check. The state "none" is for something that is absent, and that a run can do without."""

    name: str
    state: Literal["ok", "none", "FAILED"]
    detail: str


def attempt(name: str, check: Callable[[], str], fix: str = "") -> Finding:
    """Run `check`, which says what it found or raises. The advice `fix` is added to its error."""
    try:
        return Finding(name, "ok", check())
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
        return Finding(name, "FAILED", f"{cause}. {fix}".rstrip())
