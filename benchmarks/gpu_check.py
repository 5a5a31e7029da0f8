"""The example workflows, the GPU tests and the GPU benchmarks, in one table. Needs no network."""

import os
import re
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Row, run_each, show
from hpcflow.cluster.workers.gpu_probe import find_cards
from hpcflow.errors import DeviceError

ROOT = Path(__file__).parent.parent
NEED_DATA = {"spectrum"}


def failures(what: str, *arguments: object) -> Row:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        print(f"{what}:\n{done.stdout}{done.stderr}", file=sys.stderr)
    counts = done.stdout.splitlines()[-1] if arguments[0] == "pytest" and done.stdout else ""
    note = counts or f"{time.perf_counter() - start:.1f} s"
    print(f"{what}: {'FAILED' if done.returncode else 'ok'}, {note}", flush=True)
    return Row(what, done.returncode, "exit code", 0, at_most=True, note=note)


def workflow(path: Path) -> Row:
    with tempfile.TemporaryDirectory() as out:
        return failures(f"{path.parent.name}/{path.name}", "hpcflow_cli", "run", path, "--device", "gpu", "--out", out)


def tests() -> Row:
    """Only the files that have GPU tests are collected, so the others' packages need not be installed."""
    files = [
        path for path in ROOT.glob("tests/**/test_*.py") if re.search(r"mark\.gpu|def test.*device", path.read_text())
    ]
    # A file stays in one process, or each process would run the workflows of that file's fixtures again.
    parallel = ["-n", "8", "--dist", "loadfile"] if find_spec("xdist") else []
    return failures("tests", "pytest", "-q", "-m", "gpu", *sorted(files), *parallel)


def main() -> None:
    try:
        card, start = ", ".join(card.name for card in find_cards()), time.perf_counter()
    except DeviceError as error:
        sys.exit(f"No GPU can be used: {error}.")
    examples = [path for path in sorted(ROOT.glob("workflows/*.yaml")) if path.stem not in NEED_DATA]
    if shared := os.environ.get("HPCFLOW_SHARED"):
        examples += sorted(Path(shared).glob("examples/*.yaml"))
    rows = [*map(workflow, examples), failures("doctor", "hpcflow_cli", "doctor", "--device", "gpu"), tests()]
    failed = [row.what for row in rows if row.value]
    measured, broken = run_each(["lattice", "stencil", "tensor"], "--device", "gpu")
    minutes = Row("this check", (time.perf_counter() - start) / 60, "minutes", 8, at_most=True, note=card)
    show([*rows, *measured, minutes])
    sys.exit(f"failed: {', '.join(failed + broken)}" if failed or broken else 0)


if __name__ == "__main__":
    main()
