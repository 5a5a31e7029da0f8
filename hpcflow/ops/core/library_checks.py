"""Runs a library's own checks while planning, so that an op need not repeat them."""

from collections.abc import Callable, Iterator
from typing import Any

from hpcflow.errors import InputError, Mistake


def checked(argument: str | None, rule: Callable[..., object], *args: Any, **kwargs: Any) -> Iterator[Mistake]:
    """Call `rule`, and give the `InputError` that it raises as a mistake in `argument`, or in the whole step."""
    try:
        rule(*args, **kwargs)
    except InputError as error:
        yield Mistake(str(error), (argument,) if argument else ())
