"""Turns a step's exceptions and warnings into messages for the user."""

from __future__ import annotations

import errno
import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hpcflow.errors import HpcflowError

MAX_WARNINGS = 1000


def explain(error: BaseException) -> str:
    """An error as the user should see it. Only an unexpected one, which means a bug, comes with its traceback."""
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"{error.strerror}. What was finished is kept: make room, as `hpcflow clean` can, and run again"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror + f": '{error.filename}'" * bool(error.filename)
    if isinstance(error, UnicodeEncodeError):
        return f"the text {error.object!a:.80} is not valid Unicode, which this format needs; use .json"
    if isinstance(error, MemoryError):
        return f"out of memory: {error}"
    return str(error) if isinstance(error, HpcflowError) else "".join(traceback.format_exception(error)).rstrip()


class _Collector(logging.Handler):
    def __init__(self, messages: list[str], thread: int | None) -> None:
        super().__init__(logging.WARNING)
        self.messages, self.thread = messages, thread

    def emit(self, record: logging.LogRecord) -> None:
        if (
            self.thread in (None, record.thread)
            and len(self.messages) < MAX_WARNINGS
            and (message := record.getMessage()) not in self.messages
        ):
            self.messages.append(message)


@contextmanager
def collecting_warnings(messages: list[str], thread: int | None = None) -> Iterator[None]:
    """Append the warnings that hpcflow logs to `messages`, each once. With `thread`, only that thread's count."""
    log = logging.getLogger("hpcflow")
    log.addHandler(collector := _Collector(messages, thread))
    try:
        yield
    finally:
        log.removeHandler(collector)
