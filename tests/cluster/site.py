"""A cluster as a site's own scripts start it, with Dask's commands, and `hpcflow` commands that use it."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import psutil

from tests.workflow import toy

FUNCTIONS = """
import ctypes, os, time
from pathlib import Path
import numpy as np

def total(path): return float(np.load(path).sum())
def square(x): return x * x
def hold_the_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)
    return seconds
def until(path, x=0):
    Path(f"{path}.{os.urandom(4).hex()}").touch()
    while not Path(path).exists():
        time.sleep(0.02)
    return x
"""

LONG_JOB = """
steps:
  fill: {op: toy.fill, value: 2}
  add: {op: toy.add, array: $fill.field, steps: 60, pause: 0.05}
  mean: {op: toy.mean, array: $add.field}
outputs: {mean.json: $mean}
"""


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return found


class Site:
    """`head` is the test host of the scheduler and the commands, or None for this machine's loopback."""

    def __init__(self, folder, head, timeouts):
        self.folder, self.head, self.processes, self.file = folder, head, [], folder / "scheduler.json"
        toy.install(folder)
        (folder / "f.py").write_text(FUNCTIONS)
        self.environment = os.environ | {
            "PYTHONPATH": f"{folder}{os.pathsep}{os.environ['PYTHONPATH']}",
            "DASK_TEMPORARY_DIRECTORY": str(folder),
            "DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED": "False",
            **{f"DASK_HPCFLOW__TIMEOUTS__{name.upper()}": f"{value}s" for name, value in timeouts.items()},
        }
        options = ["--port", 0, "--no-dashboard", "--dashboard-address", "127.0.0.1:0", "--scheduler-file", self.file]
        self.scheduler = self._dask("scheduler", options, head)
        wait_for(lambda: self.file.exists() and self.file.read_text().strip().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]

    def worker(self, host=None, port=0, threads=1, **environment):
        """It has no nanny, so nothing replaces it. Its `address` is known once it has joined."""
        options = [self.address, "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        options += ["--nthreads", threads, "--worker-port", port, "--memory-limit", "2GB"]
        return self._dask("worker", options, host, environment)

    def joined(self, *workers):
        for worker in workers:
            wait_for(lambda worker=worker: "Registered to" in worker.log.read_text())
            worker.address = worker.log.read_text().partition("Start worker at:")[2].split()[0]
            process = psutil.Process(worker.pid)
            worker.process = process.children()[0] if worker.host else process
        return workers

    def start(self, text, *arguments):
        (self.folder / "flow.yaml").write_text(f"hpcflow: 1\n{text}")
        command = ["-m", "hpcflow_cli", "run", self.folder / "flow.yaml", "--out", self.folder / "out"]
        return self.python([*command, "--cluster", self.address, *arguments], self.head)

    def finish(self, run, code=0, seconds=120):
        """All that the command printed."""
        run.wait(seconds)
        printed = run.log.read_text()
        assert run.returncode == code and "Traceback" not in printed, printed
        return printed

    def run(self, text, *arguments, code=0):
        return self.finish(self.start(text, *arguments), code)

    def hpcflow(self, command):
        return self.finish(self.python(["-m", "hpcflow_cli", command, self.folder / "out"], None))

    def record(self):
        path = self.folder / "out/.hpcflow/run.json"
        return json.loads(path.read_text()) if path.exists() else {}

    def result(self, name):
        return json.loads((self.folder / "out" / name).read_text())

    def is_adding(self):
        """Whether the long job is in its loop."""
        return any(job["step"] == "add" for job in self.record().get("running", ()))

    def _dask(self, command, options, host, environment=None):
        where = ["--host", host.address if host else "127.0.0.1"]
        return self.python(["-m", f"distributed.cli.dask_{command}", *where, *options], host, environment)

    def python(self, arguments, host, environment=None):
        command, log = [sys.executable, "-P", *map(str, arguments)], self.folder / f"{len(self.processes)}.log"
        with log.open("w") as output:
            process = subprocess.Popen(
                host.command(*command) if host else command,
                env=self.environment | (environment or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        process.log, process.host = log, host
        self.processes.append(process)
        return process


@contextmanager
def site(folder, head=None, **timeouts):
    made = Site(folder, head, timeouts)
    try:
        yield made
    finally:
        for process in made.processes:
            process.kill()
            process.wait()
