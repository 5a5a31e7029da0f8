import subprocess
import sys

import pytest

from tests.cluster.launching import Folder


@pytest.fixture
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFLOW_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def hpcflow_command(state):
    def run(*arguments, expect=0):
        command = [sys.executable, "-m", "hpcflow_cli", *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120)
        assert done.returncode == expect and "Traceback" not in done.stderr, done.stderr
        return done

    return run


@pytest.fixture
def folder(tmp_path_factory, monkeypatch):
    made = Folder(tmp_path_factory.mktemp("run"), monkeypatch)  # MPI's sockets need a short path.
    yield made
    made.close()
