"""A colleague's store, or one in an archive."""

import json
import os
import shutil
import subprocess
import sys

import pytest

TEXT = """
    params: {n: 300}
    steps: {ramp: {op: python, call: f.py:ramp, with: {n: $n}}}
    outputs: {sum.json: $(sum(ramp))}
    """


@pytest.fixture
def command(project):
    """Runs the workflow, with no right to write to what an earlier run left. Root first gives up its own."""
    project.run(TEXT)
    as_user = ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] * (os.getuid() == 0)
    if as_user and (not shutil.which("setpriv") or subprocess.run([*as_user, "true"], check=False).returncode):
        pytest.skip("root can write anywhere, and cannot give that up here")
    subprocess.run(["chmod", "-R", "a-w", project.out], check=True)
    line = [*as_user, sys.executable, "-m", "hpcflow_cli", "run", project.file, "--json"]
    yield lambda *more: subprocess.run([*line, *more], capture_output=True, text=True, check=False)
    subprocess.run(["chmod", "-R", "u+w", project.out], check=True)


def test_a_read_only_store_serves_what_it_holds(project, command):
    mine = ["--out", project.folder / "mine", "--store", project.out / ".store"]
    summary = json.loads(command(*mine).stdout)
    assert (summary["state"], summary["warnings"]) == ("done", [])
    refused = command(*mine, "--set=n=4")
    assert refused.returncode == 2 and "is read-only, and lacks ramp" in refused.stderr
    assert (project.folder / "mine/sum.json").read_text() == f"{299 * 300 // 2}\n"


def test_so_does_a_read_only_folder_of_outputs(project, command):
    summary = json.loads(command("--out", project.out).stdout)
    assert (summary["state"], summary["outputs"]["sum.json"]["state"]) == ("done", "current")
    assert command("--out", project.out, "--set=n=4").returncode == 2
