"""The GPU tests, the example workflows and the GPU benchmarks, in one table. Needs no network."""

import os
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

from benchmarks.harness import Row, run_each, show
from hpcflow.kernel import get_device

ROOT = Path(__file__).parent.parent
NEED_DATA = {"spectrum"}


def failures(what: str, *arguments: object) -> Row:
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-m", *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        print(f"{what}:\n{done.stdout}{done.stderr}", file=sys.stderr)
    counts = done.stdout.splitlines()[-1] if arguments[0] == "pytest" and done.stdout else ""
    return Row(
        what, done.returncode, "exit code", 0, at_most=True, note=counts or f"{time.perf_counter() - start:.1f} s"
    )


def main() -> None:
    card, start = get_device("gpu").name, time.perf_counter()
    rows = [failures("tests", "pytest", "-q", "-m", "gpu", *["-n", "8"] * bool(find_spec("xdist")))]
    examples = [path for path in sorted(ROOT.glob("workflows/*.yaml")) if path.stem not in NEED_DATA]
    if shared := os.environ.get("HPCFLOW_SHARED"):
        examples += sorted(Path(shared).glob("examples/*.yaml"))
    for path in examples:
        with tempfile.TemporaryDirectory() as out:
            rows.append(
                failures(f"{path.parent.name}/{path.name}", "hpcflow_cli", "run", path, "--device", "gpu", "--out", out)
            )
    failed = [row.what for row in rows if row.value]
    measured, broken = run_each(["lattice", "stencil", "tensor"], "--device", "gpu")
    show(
        [*rows, *measured, Row("this check", (time.perf_counter() - start) / 60, "minutes", 8, at_most=True, note=card)]
    )
    sys.exit(f"failed: {', '.join(failed + broken)}" if failed or broken else 0)


if __name__ == "__main__":
    main()
