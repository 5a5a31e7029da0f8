"""The errors that users are meant to read, and `Mistake`, which says where in their input something is wrong."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Self, TypeAlias

Place: TypeAlias = tuple[str | int, ...]
"""The keys and list indices that lead to a value, such as ("steps", "quark", "kappa")."""


@dataclass(frozen=True)
class Mistake:
    """What is wrong with a value, and what to do about it.

    `at` leads to the value, as ("update", 2) does, and `offset` counts characters into its text. With `at_key`, it is
    the value's key that is wrong. A `YamlDocument` turns those into a `file`, a `line` and a `column`, which count from
    1, and adds the `text` of that line.

    >>> print(Mistake("unknown name 'v'", at=("update", 2)))
    update[2]: unknown name 'v'
    """

    message: str
    at: Place = ()
    offset: int = 0
    _: KW_ONLY
    at_key: bool = False
    file: str = ""
    line: int = 0
    column: int = 0
    text: str = field(default="", compare=False)

    def under(self, *place: str | int) -> Mistake:
        """The same mistake, as seen from the value that holds this one at `place`."""
        return replace(self, at=(*place, *self.at))

    def __str__(self) -> str:
        position = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        path = "".join(f"[{word}]" if isinstance(word, int) else f".{word}" for word in self.at).removeprefix(".")
        return ": ".join(part for part in (position, path, self.message) if part)


class HpcflowError(Exception):
    """A failure whose message says what was found, what was expected and what to do.

    The command line prints it without a traceback. It is pickled between processes, so a subclass must be able to take
    its message as its only argument.
    """


class InputError(HpcflowError, ValueError):
    """An argument or a data file that cannot be used. `mistakes` has each thing that is wrong, with its place."""

    def __init__(self, message: str, at: Place = (), offset: int = 0) -> None:
        super().__init__(message)
        self.mistakes = [Mistake(message, at, offset)]

    @classmethod
    def of(cls, mistakes: Iterable[Mistake]) -> Self:
        """One error for several mistakes. Its message has a line for each, which starts with the place."""
        mistakes = list(mistakes)
        error = cls("\n".join(map(str, mistakes)))
        error.mistakes = mistakes
        return error

    @property
    def offset(self) -> int:
        """Where in a text the first mistake is."""
        return self.mistakes[0].offset


class ConvergenceError(HpcflowError, ArithmeticError):
    """An iteration that did not reach its goal, or whose numbers became infinite or NaN."""


class DeviceError(HpcflowError, RuntimeError):
    """A device that is missing, or too small for what was asked of it."""


@contextmanager
def located(*place: str | int) -> Iterator[None]:
    """Say that an `InputError` in the block is about the value at `place`."""
    try:
        yield
    except InputError as error:
        raise InputError.of(mistake.under(*place) for mistake in error.mistakes) from None


class Mistakes(list[Mistake]):
    """Collects the mistakes of several checks, so that the user learns of them all at once."""

    @contextmanager
    def at(self, *place: str | int) -> Iterator[None]:
        """An `InputError` ends the block, and is noted as a mistake in the value at `place`."""
        try:
            yield
        except InputError as error:
            self.extend(mistake.under(*place) for mistake in error.mistakes)

    def raise_if_any(self) -> None:
        if self:
            raise InputError.of(self)
