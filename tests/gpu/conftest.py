import shutil
import subprocess
import sys

import pytest

from tests import simulated_gpu
from tests.simulated_gpu import event_log


class Simulation:
    """Starts processes that see simulated cards, and reads what the cards did."""

    def __init__(self, folder):
        self.folder, self.event_log = folder, folder / "event_log"

    def environment(self, cards, **more):
        return simulated_gpu.environment(cards, self.event_log, HPCFLOW_STATE=str(self.folder / "state"), **more)

    def python(self, cards, *arguments, expect=0, **more):
        command, environment = [sys.executable, *map(str, arguments)], self.environment(cards, **more)
        done = subprocess.run(command, env=environment, cwd=self.folder, capture_output=True, text=True, timeout=550)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    def hpcflow(self, cards, *arguments, **options):
        done = self.python(cards, "-m", "hpcflow_cli", *arguments, **options)
        assert "Traceback" not in done.stderr, done.stderr
        return done

    def cards_that(self, event, caller=""):
        """The trial kernel, with which a card is probed, does not count."""
        entries = (
            each
            for each in event_log.read(self.event_log)
            if (each.event, each.detail) != ("launch", "hpcflow__double")
        )
        return {each.card for each in entries if each.event == event and caller in each.caller}

    def transports(self):
        """Going by what the cards were asked to do, and not by what the product says."""
        signs = {
            "cuda-ipc": self.cards_that("open IPC handle"),
            "shared-memory": self.cards_that("pin"),
            "connections": self.cards_that("allocate pinned"),
        }
        return {name for name, cards in signs.items() if cards}


@pytest.fixture
def simulation(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("the simulated GPU needs g++")
    yield (simulation := Simulation(tmp_path))
    assert event_log.faults(simulation.event_log) == []


@pytest.fixture
def dask_cuda():
    if not simulated_gpu.DASK_CUDA.is_dir():
        pytest.skip("needs dask-cuda, which `make test` installs")
