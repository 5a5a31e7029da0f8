"""The SSA form that this thread is recording, to which each operation on a traced value appends an instruction."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from hpcflow.errors import HpcflowError
from hpcflow.kernel.ir.form import BOOL, Form, Instruction, Type


class TraceError(HpcflowError, TypeError):
    """A kernel or a launch that cannot be compiled as written."""


@dataclass
class _Recorder:
    form: Form
    regions: list[list[Instruction]]
    ended: set[Instruction] = field(default_factory=set)


_current: ContextVar[_Recorder] = ContextVar("recorder")


def _recorder() -> _Recorder:
    try:
        return _current.get()
    except LookupError:
        raise TraceError("traced values and kernel statements exist only inside a kernel that is launched") from None


@contextmanager
def recording(form: Form) -> Iterator[None]:
    token = _current.set(recorder := _Recorder(form, [form.body]))
    try:
        yield
        if len(recorder.regions) > 1:
            raise TraceError(_LEFT_EARLY)
    finally:
        _current.reset(token)


_LEFT_EARLY = "a traced loop cannot be left with break or return: give `loop_while` a condition that ends it"


def current_form() -> Form:
    return _recorder().form


def last_op() -> Instruction | None:
    return next(reversed(_recorder().regions[-1]), None)


def emit(name: str, type: Type = BOOL, *args: Instruction, attr: Any = None) -> Instruction:
    recorder = _recorder()
    if not recorder.ended.isdisjoint(args):
        raise TraceError("a value was made inside a loop or a condition and used after it: carry it out in a Var")
    recorder.regions[-1].append(op := Instruction(name, type, args, attr))
    return op


def begin() -> list[Instruction]:
    """Open a nested region."""
    _recorder().regions.append(region := [])  # type: ignore[var-annotated]
    return region


def end(region: list[Instruction], *also: Instruction) -> None:
    """Close a region, whose values go out of scope."""
    recorder = _recorder()
    if recorder.regions.pop() is not region:
        raise TraceError(_LEFT_EARLY)
    recorder.ended.update(region, also)
