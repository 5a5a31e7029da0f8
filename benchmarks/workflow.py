"""The command beside Snakemake's: start-up, 500 shell steps, and how time and memory grow with a campaign."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.harness import Row, interleaved, main

STEPS = 500
# Both programs start from cached bytecode, as they do once installed.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}

FILES = {
    "shell.yaml": f"""
hpcflow: 1
sweep: {{k: {{range: [0, {STEPS}]}}}}
steps:
  one: {{op: shell, run: [bash, -c, 'echo "$1" > out.txt', bash, $k], files: [out.txt]}}
  all: {{op: shell, run: [cat, $one.out.txt], over: k}}
outputs: {{all.txt: $all.stdout}}
""",
    "Snakefile": f"""
rule all:
    input: expand("made/{{k}}.txt", k=range({STEPS}))
    output: "made/all.out"
    shell: "cat {{input}} > {{output}}"
rule one:
    output: "made/{{k}}.txt"
    shell: "echo {{wildcards.k}} > {{output}}"
""",
    "steps.py": "def square(x): return x * x\ndef total(values): return int(sum(values))\n"
    "def stubborn():\n    open('began', 'w').close()\n    return sum(range(10**12))\n",
    "many.yaml": """
hpcflow: 1
params: {n: 10}
sweep: {k: {range: [0, $n]}}
steps:
  square: {op: python, call: steps.py:square, with: {x: $k}}
  total: {op: python, call: steps.py:total, with: {values: $square}, over: k}
outputs: {total.json: $total}
""",
    "ensemble.yaml": """
hpcflow: 1
params: {n: 10}
sweep: {seed: {range: [0, $n]}}
steps:
  gauge: {op: qcd.generate, dims: [8, 8, 8, 8], seed: $seed, start: weak, keep: false}
  plaquette: {op: qcd.plaquette, gauge: $gauge}
outputs: {plaquette.csv: $plaquette.mean}
""",
    "long.yaml": """
hpcflow: 1
steps:
  gauge: {op: qcd.generate, dims: [8, 8, 8, 8], seed: 1, start: hot, beta: 6, sweeps: 1000000}
  stubborn: {op: python, call: steps.py:stubborn}
""",
    "pion.yaml": """
hpcflow: 1
steps:
  gauge: {op: qcd.generate, dims: [4, 4, 4, 8], seed: 1, start: weak}
  plaquette: {op: qcd.plaquette, gauge: $gauge}
  source: {op: qcd.source, gauge: $gauge, at: [0, 0, 0, 6], smear: {width: 2.0, steps: 5}}
  quark: {op: qcd.propagator, gauge: $gauge, source: $source, kappa: 0.11, time_boundary: open, tolerance: 1e-12}
  pion: {op: qcd.meson, quark: $quark, gamma: g5}
outputs: {plaquette.json: $plaquette, pion.npy: $pion, pion.csv: $pion}
""",
}


@contextmanager
def project() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in FILES.items():
            Path(folder, name).write_text(text)
        yield Path(folder)


def command(folder: Path, program: str, *arguments: str, fresh: bool = False) -> tuple[float, int]:
    """The seconds that a command takes, and the peak memory of its own process in bytes."""
    for name in ({"hpcflow": ["results"], "snakemake": ["made", ".snakemake"]}[program]) if fresh else ():
        shutil.rmtree(folder / name, ignore_errors=True)
    line = [Path(sys.executable).with_name(program), *arguments]
    with tempfile.TemporaryFile() as log:
        start = time.perf_counter()
        process = subprocess.Popen(line, cwd=folder, env=ENVIRONMENT, stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed, process.returncode = time.perf_counter() - start, status
        if status:
            log.seek(0)
            raise RuntimeError(log.read().decode())
    return elapsed, usage.ru_maxrss * 1024


def seconds(*arguments, **options) -> float:
    return command(*arguments, **options)[0]


def compared(folder: Path, what: str, ours: list[str], theirs: list[str], target: float, repeats=3, **options) -> Row:
    lines = {"hpcflow": ours, "snakemake": theirs}
    times = interleaved(
        {name: partial(seconds, folder, name, *line, **options) for name, line in lines.items()}, repeats
    )
    note = f"{times['hpcflow']:.2f} s against {times['snakemake']:.2f} s"
    return Row(what, times["snakemake"] / times["hpcflow"], "x Snakemake", target, note=note)


def start(device: str) -> Iterator[Row]:
    """The pion is the Wilson example's, on its own file if HPCFLOW_SHARED names it and else on a generated field."""
    with project() as folder:
        yield compared(folder, "--help", ["--help"], ["--help"], 2, repeats=5)
        shared = os.environ.get("HPCFLOW_SHARED")
        pion = f"{shared}/examples/wilson_pion.yaml" if shared else "pion.yaml"
        times = interleaved({"pion": partial(seconds, folder, "hpcflow", "run", pion, fresh=True)}, 3)
        yield Row("the 4^3 x 8 pion, as a whole command", times["pion"], "s", 4, at_most=True, note=Path(pion).name)


def shell(device: str) -> Iterator[Row]:
    ours, theirs = ["run", "shell.yaml", "--workers=2"], ["--cores=2"]
    with project() as folder:
        yield compared(folder, f"{STEPS} shell steps", ours, theirs, 4, repeats=1, fresh=True)
        assert (folder / "results/shell/all.txt").read_text() == (folder / "made/all.out").read_text()
        yield compared(folder, "the same, with nothing to do", ours, theirs, 2)
        yield compared(folder, "check, against a dry run", ["check", "shell.yaml"], [*theirs, "--dry-run"], 2)


def interrupt(device: str) -> Iterator[Row]:
    """One worker is inside a call that holds the GIL."""

    def stop() -> float:
        with project() as folder:
            line = [Path(sys.executable).with_name("hpcflow"), "run", "long.yaml"]
            listening = partial(signal.signal, signal.SIGINT, signal.default_int_handler)
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            with subprocess.Popen(line, cwd=folder, env=ENVIRONMENT, preexec_fn=listening, **quiet) as process:
                while process.poll() is None and not (folder / "began").exists():
                    time.sleep(0.05)
                time.sleep(1)
                start = time.perf_counter()
                process.send_signal(signal.SIGINT)
                assert process.wait() == 130
                return time.perf_counter() - start

    yield Row("from Ctrl-C to the exit, the worst of 3", max(stop() for _ in range(3)), "s", 2, at_most=True)


def growth(device: str) -> Iterator[Row]:
    measured = {}
    for count in (10_000, 100_000):
        with project() as folder:
            for what in ("run", "rerun"):
                measured[what, count] = command(folder, "hpcflow", "run", "many.yaml", f"--set=n={count}")
            assert int((folder / "results/many/total.json").read_text()) == sum(k * k for k in range(count))
    for what in ("run", "rerun"):
        small, large = measured[what, 10_000], measured[what, 100_000]
        for k, (name, unit, scale) in enumerate([("time", "s", 1), ("memory", "MB", 1e6)]):
            note = f"{small[k] / scale:.3g} to {large[k] / scale:.3g} {unit}"
            yield Row(f"{what} of 100,000 steps over 10,000: {name}", large[k] / small[k], "x", 10, True, note)


def ensemble(device: str) -> Iterator[Row]:
    """Keeping 1,000 of these fields would take 2.4 GB. A child's peak counts once it has been waited for."""
    with project() as folder:
        runs = [command(folder, "hpcflow", "run", "ensemble.yaml", f"--set=n={n}", fresh=True) for n in (10, 10, 1000)]
    few, many = (memory / 1e6 for _, memory in runs[1:])
    note = f"{few:.0f} to {many:.0f} MB in the largest process; {runs[2][0]:.0f} s"
    yield Row("peak memory of 1,000 configurations over 10", many / few, "x", note=note)


if __name__ == "__main__":
    main({"start": start, "shell": shell, "interrupt": interrupt, "growth": growth, "ensemble": ensemble})
