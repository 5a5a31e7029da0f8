"""Asking a library, while planning, what it would refuse while running."""

from collections.abc import Callable, Iterator
from typing import Any

from hpcflow.errors import InputError, Mistake


def checked(argument: str | None, rule: Callable[..., object], *args: Any, **kwargs: Any) -> Iterator[Mistake]:
    """What a library's rule refuses, as a mistake at an argument."""
    try:
        rule(*args, **kwargs)
    except InputError as error:
        yield Mistake(str(error), (argument,) if argument else ())
