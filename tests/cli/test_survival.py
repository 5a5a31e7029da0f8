"""The real command, in processes of its own: killed, interrupted, starved of disk and sharing a store."""

import json
import os
import random
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from hpcflow.workflow import read_summary
from tests.workflow import toy

CAMPAIGN = """
hpcflow: 1
sweep: {k: {range: [0, 6]}}
steps:
  fill: {op: toy.fill, value: $k}
  add: {op: toy.add, array: $fill.field, steps: 6}
  mean: {op: toy.mean, array: $add.field}
  text: {op: shell, run: [sh, -c, 'echo $1 > out', sh, $mean], files: [out]}
  joined: {op: shell, run: [cat, $text.out], over: k}
outputs: {joined.txt: $joined.stdout, fields.npy: $add.field, mean.csv: $mean}
"""


@pytest.fixture
def start(tmp_path):
    toy.install(tmp_path)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}

    def start(*arguments, workers=2, **options):
        command = [
            sys.executable,
            "-m",
            "hpcflow_cli",
            "run",
            "flow.yaml",
            "--json",
            f"--workers={workers}",
            *arguments,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(command, cwd=tmp_path, env=environment, **pipes, **options)

    return start


def finish(process, code=0):
    out, err = process.communicate()
    assert process.returncode == code and "Traceback" not in err, out + err
    return json.loads(out)


def outputs(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


def alive(processes):
    return [process for process in processes if process.is_running() and process.status() != "zombie"]


def test_after_sigkill_the_same_command_finishes_with_the_same_results(tmp_path, start):
    (tmp_path / "flow.yaml").write_text(CAMPAIGN)
    finish(start("--out=clean", "--checkpoint=0"))
    expected = outputs(tmp_path / "clean")
    assert expected["joined.txt"] == b"6.0\n7.0\n8.0\n9.0\n10.0\n11.0\n"

    def trial(seed):
        # A moment is a count of stored results and a delay, so that the moments spread alike on any machine.
        chance, out = random.Random(seed), tmp_path / f"out{seed}"
        entries, arguments = round(seed * 25 / 19), [f"--out={out}", "--checkpoint=0"]
        process = start(*arguments)
        while not (out / ".hpcflow").exists() or len(list(out.glob(".store/*/results/*/*.json"))) < entries:
            assert process.poll() in (None, 0)
            time.sleep(0.005)
        time.sleep(chance.uniform(0, 0.01))
        process.kill()
        process.communicate()
        assert outputs(out).items() <= expected.items()
        stored = len(list(out.glob(".store/*/results/*/*.json")))
        steps = finish(start(*arguments, workers=chance.choice([1, 2])))["steps"]
        assert outputs(out) == expected and not list(out.glob(".*.partial"))
        assert sum(step["ran"] for name, step in steps.items() if name != "fill") <= 19 - max(stored - 6, 0)
        return process.returncode

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(trial, range(20))).count(-signal.SIGKILL) >= 19


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_stopping_keeps_what_is_finished_and_leaves_no_process(tmp_path, start, eventually, stop):
    (tmp_path / "flow.yaml").write_text(f"""
        hpcflow: 1
        params: {{seconds: 600}}
        steps:
          first: {{op: shell, run: [echo, 1]}}
          slow: {{op: shell, run: [sh, -c, 'sleep $1 & touch {tmp_path}/began; wait', sh, $seconds, $first.stdout]}}
        """)
    process = start(preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    eventually((tmp_path / "began").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    assert "another run is writing" in start().communicate()[1]
    process.send_signal(stop)
    if stop == signal.SIGINT:
        assert finish(process, 130)["state"] == "interrupted"
    process.communicate()
    eventually(lambda: not alive(family))
    assert read_summary(tmp_path / "results/flow").state == ("interrupted" if stop == signal.SIGINT else "killed")
    assert finish(start("--set=seconds=0"))["steps"]["first"]["reused"] == 1


def test_a_lost_worker_costs_only_the_work_since_the_checkpoint(tmp_path, start):
    (tmp_path / "once.sh").write_text(f"echo x >> out; mkdir {tmp_path}/once && kill -9 $PPID || true")
    (tmp_path / "crash.py").write_text("import os\ndef f(after): os._exit(1)")
    (tmp_path / "flow.yaml").write_text(f"""
        hpcflow: 1
        steps:
          fill: {{op: toy.fill, value: 1}}
          add: {{op: toy.add, array: $fill.field, steps: 20, kill_at: 12, marker: {tmp_path}/killed}}
          after: {{op: toy.mean, array: $fill.field, plus: $add.first}}
          again: {{op: shell, run: [sh, {{file: once.sh}}, $after], files: [out]}}
          crash: {{op: python, call: crash.py:f, with: {{after: $again.stdout}}}}
        outputs: {{field.npy: $add.field, after.json: $after, again.txt: $again.out}}
        """)
    [failure] = finish(start("--out=out", "--checkpoint=0"), 1)["failures"]
    assert failure["step"] == "crash" and "exited with code 1" in failure["message"]
    assert (tmp_path / "killed").exists() and np.all(np.load(tmp_path / "out/field.npy") == 21)
    assert (tmp_path / "out/again.txt").read_text() == "x\n"
    assert 1 + 10 <= json.loads((tmp_path / "out/after.json").read_text()) <= 1 + 12


def test_two_runs_share_a_store_and_the_work(tmp_path, start):
    (tmp_path / "flow.yaml").write_text(f"""
        hpcflow: 1
        sweep: {{k: {{range: [0, 30]}}}}
        steps:
          a: {{op: shell, run: [sh, -c, 'sleep 0.03; echo $1 | tee -a {tmp_path}/log', sh, $k]}}
        outputs: {{a.txt: $a.stdout}}
        """)
    for process in [start(f"--out={out}", "--store=store", workers=1) for out in "xy"]:
        finish(process)
    expected = list(map(str, range(30)))
    assert (tmp_path / "x/a.txt").read_text().split() == (tmp_path / "y/a.txt").read_text().split() == expected
    assert sorted((tmp_path / "log").read_text().split(), key=int) == expected


def test_writes_that_fail_for_room_lose_nothing(tmp_path, start):
    """A limit on files' sizes fails a write halfway, as a full disk does, and needs no privileges."""
    (tmp_path / "flow.yaml").write_text("""
        hpcflow: 1
        sweep: {k: [1, 2, 3]}
        steps:
          small: {op: toy.fill, value: $k}
          large: {op: array.random, shape: [100000], seed: 1}
        outputs: {stacked.npy: $small.field, large.npy: $large, value.json: $small.value}
        """)
    limited = start("--out=out", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)))
    failures = finish(limited, 1)["failures"]
    assert [failure["step"] for failure in failures] == ["large", "the output stacked.npy"]
    assert all("make room" in failure["message"] for failure in failures), failures
    assert list(outputs(tmp_path / "out")) == ["value.json"] and not list(tmp_path.rglob("*.partial"))
    steps = finish(start("--out=out"))["steps"]
    assert (steps["small"]["ran"], steps["large"]["ran"]) == (0, 1)
    assert list(np.load(tmp_path / "out/stacked.npy")[:, -1]) == [1, 2, 3]
