"""Commands and scripts that run in a test's folder, for the tests of launchers."""

import json
import os
import subprocess
import sys

from hpcflow.store import Store
from tests.cluster.site import LONG_JOB, wait_for
from tests.workflow import toy

PYTHON = [sys.executable, "-P"]
HPCFLOW = [*PYTHON, "-m", "hpcflow_cli"]
RUN = [*HPCFLOW, "run", "flow.yaml", "--out", "out"]
ENDLESS_JOB = LONG_JOB.replace("pause: 0.05", "pause: $pause") + "params: {pause: 0.5}"
"""It takes half a minute. `QUICKLY` lets the rest of it run at once, under the same keys."""
QUICKLY = ["--set", "pause=0"]
TIDY_SCRIPT = """
[ -e "$MARK" ] && { echo 60; exit; }
trap 'echo 18; exit $1' USR1 TERM
echo $$ > "$MARK.new"; mv "$MARK.new" "$MARK"
sleep 100 > /dev/null 2>&1 & wait
"""
"""It writes its process id to the file $MARK, and gives 18 on a signal. Run again, it gives 60 at once."""


class Folder:
    """The present folder, with the toy ops installed in it. Its commands' scratch files go to `scratch`."""

    def __init__(self, path, monkeypatch):
        self.path, self.scratch, self.processes = path, path / "t", []
        toy.install(path)
        self.scratch.mkdir()
        monkeypatch.chdir(path)
        monkeypatch.setenv("PYTHONPATH", f"{path}{os.pathsep}{os.environ['PYTHONPATH']}")
        monkeypatch.setenv("HPCFLOW_STATE", str(path / "state"))
        monkeypatch.setenv("TMPDIR", str(self.scratch))

    def flow(self, text):
        (self.path / "flow.yaml").write_text(f"hpcflow: 1\n{text}")

    def start(self, command, **environment):
        log = self.path / f"{len(self.processes)}.log"
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = subprocess.Popen(list(map(str, command)), env=os.environ | environment, **streams)
        process.log = log
        self.processes.append(process)
        return process

    def finish(self, process, code=0, seconds=120):
        """All that it printed. A `code` of None stands for any failure, as launchers have their own."""
        try:
            process.wait(seconds)
        finally:
            printed = process.log.read_text()
            print(printed)
        assert process.returncode != 0 if code is None else process.returncode == code
        assert "Traceback" not in printed
        return printed

    def run(self, command, code=0, **environment):
        return self.finish(self.start(command, **environment), code)

    def result(self, name):
        return json.loads((self.path / "out" / name).read_text())

    def record(self):
        return self.result(".hpcflow/run.json") if (self.path / "out/.hpcflow/run.json").exists() else {}

    def checkpoints(self):
        return list(self.path.glob("out/.store/*/checkpoints/*/*.json"))

    def wait_until_adding(self):
        wait_for(lambda: any(job["step"] == "add" and job["values"] for job in self.record().get("running", ())))

    def provenance(self):
        """By step, what the store says of how its result was made."""
        store = Store(self.path / "out/.store")
        found = (store.read(path.stem).provenance for path in store.base.glob("results/*/*.json"))
        return {provenance["step"]: provenance for provenance in found}

    def close(self):
        for process in self.processes:
            process.terminate()
            process.wait()
