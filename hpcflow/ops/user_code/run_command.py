"""Runs a `shell` step."""

from __future__ import annotations

import math
import os
import select
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from subprocess import PIPE, Popen, TimeoutExpired
from typing import Any

from hpcflow.formula import suggest
from hpcflow.ops.core.arguments import native
from hpcflow.ops.user_code.step_task import StepError, current_task, describe_exit, supervise
from hpcflow.ops.user_code.undeclared.program_reads import follow_command
from hpcflow.ops.user_code.undeclared.tracking import InputTracker

MAX_STDOUT = 16 << 20
MAX_STDERR = 1 << 30
SHOWN_BYTES = 2000
_POLL_SECONDS = 0.1
_PIPE_BYTES = 1 << 16


def run_command(
    run: Sequence[str], files: Mapping[str, str], env: Mapping[str, str], folder: Path, declared: Sequence[Path]
) -> dict[str, Any]:
    """Run a program in an empty folder. `folder` is the workflow's, and `declared` are the files in the key."""
    task, words, env = current_task(), list(map(native, run)), {name: native(value) for name, value in env.items()}
    (work := task.scratch).mkdir(parents=True)
    tracker, printed = InputTracker(task, folder, declared, env), _Printed(run[0])
    follow_command(tracker, words)
    try:
        variables = {**os.environ, **env} if env else None
        code = supervise(words, task, printed.collect, cwd=work, env=variables, stdout=PIPE, stderr=PIPE, bufsize=0)
    except (FileNotFoundError, PermissionError) as error:
        advice = "`run` is a list: the program, then each argument" if " " in run[0] else _ADVICE
        raise StepError(f"cannot run '{run[0]}': {error.strerror}; {advice}") from None
    if code:
        raise StepError(
            "\n".join(filter(None, [f"'{run[0]}' {describe_exit(code)}", printed.last(), _unmarked(run, folder)]))
        )
    result: dict[str, Any] = {"stdout": printed.stdout.decode(errors="replace")}
    for part, name in files.items():
        if not ((path := work / native(name)).is_file() or path.is_dir()):
            written = sorted(str(path.relative_to(work)) for path in work.rglob("*"))
            raise StepError(f"'{run[0]}' did not write the file '{name}'{suggest(name, written)}")
        result[part] = path
    task.reads.update(tracker.used())
    return result


class _Printed:
    """Keeps all of a program's standard output and the end of its standard error in memory, to fill no disk."""

    def __init__(self, program: str) -> None:
        self.program, self.stdout, self.stderr, self.stderr_bytes = program, bytearray(), b"", 0

    def collect(self, child: Popen[bytes], timeout: float | None) -> int:
        """Read until the program ends, even if a process that it left in the background keeps the pipes open."""
        assert child.stdout and child.stderr
        readers = {child.stdout.fileno(): self._keep_stdout, child.stderr.fileno(): self._keep_stderr}
        pipes, deadline, ended = select.poll(), time.monotonic() + (timeout or math.inf), math.inf
        for pipe in readers:
            pipes.register(pipe, select.POLLIN)
        while readers:
            is_last = time.monotonic() > ended + _POLL_SECONDS
            for pipe, _ in pipes.poll(1000 * _POLL_SECONDS):
                if data := os.read(pipe, 16 * _PIPE_BYTES if is_last else _PIPE_BYTES):
                    readers[pipe](data)
                else:
                    pipes.unregister(pipe)
                    del readers[pipe]
            if is_last:
                break
            if child.poll() is not None:
                ended = min(ended, time.monotonic())
            elif time.monotonic() > deadline:
                raise TimeoutExpired(self.program, timeout or 0)
        return child.wait(timeout and max(deadline - time.monotonic(), 0))

    def _keep_stdout(self, data: bytes) -> None:
        self.stdout += data
        if len(self.stdout) > MAX_STDOUT:
            raise StepError(
                f"'{self.program}' was stopped, as it printed over {MAX_STDOUT >> 20} MiB; "
                "write a file, and name it under `files`"
            )

    def _keep_stderr(self, data: bytes) -> None:
        self.stderr, self.stderr_bytes = (
            (self.stderr + data[-SHOWN_BYTES:])[-SHOWN_BYTES:],
            self.stderr_bytes + len(data),
        )
        if self.stderr_bytes > MAX_STDERR:
            raise StepError(
                f"'{self.program}' was stopped, as it printed over {MAX_STDERR >> 20:,} MiB of errors, "
                f"which end:\n{self.last()}"
            )

    def last(self) -> str:
        return (self.stderr or self.stdout[-SHOWN_BYTES:]).decode(errors="replace").rstrip()


_ADVICE = "a program is on the workers' PATH, or is an executable file beside the workflow, written ./name"


def _unmarked(run: Sequence[str], folder: Path) -> str:
    """Advice for a failure, if an argument names a file beside the workflow without `{file: ...}`."""
    for word in run[1:]:
        if not Path(word).is_absolute() and os.path.isfile(folder / word):  # noqa: PTH113 - never raises
            return f"The program runs in an empty folder: write {{file: {word}}} to give it that file."
    return ""
