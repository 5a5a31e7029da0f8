"""Run workflows/campaign.yaml on a standing cluster again and again, while workers and clients are killed.

python -m benchmarks.soak [MINUTES]
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

from benchmarks.harness import Row, show
from hpcflow.cluster import open_cluster

CAMPAIGN = Path(__file__).parent.parent / "workflows/campaign.yaml"
HPCFLOW = [sys.executable, "-m", "hpcflow_cli"]
CALM_SECONDS = (2, 10)
HUNG_SECONDS = 600


def command(*arguments: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run([*HPCFLOW, *arguments], capture_output=True, text=True)


def holdings(scheduler: int) -> dict[str, float]:
    """The processes, memory, file handles and shared mappings that the cluster holds once it is idle."""
    time.sleep(5)
    processes = [psutil.Process(scheduler), *psutil.Process(scheduler).children(recursive=True)]
    maps = [m.path for process in processes for m in process.memory_maps(grouped=False)]
    return {
        "processes": len(processes),
        "memory in MB": sum(process.memory_info().rss for process in processes) / 1e6,
        "file handles": sum(process.num_fds() for process in processes),
        "shared mappings": sum("memfd" in path or "/dev/shm" in path for path in maps),
    }


def disturbed_run(out: Path, rng: random.Random, events: Counter[str], errors: Path) -> None:
    """Run the same command until it has finished."""
    deadline = time.monotonic() + HUNG_SECONDS
    while True:
        with errors.open("w") as log:
            run = subprocess.Popen(
                [*HPCFLOW, "run", CAMPAIGN, "--cluster", "soak", "--out", out], stdout=log, stderr=log
            )
        try:
            while time.monotonic() < deadline:
                try:
                    run.wait(rng.uniform(*CALM_SECONDS))
                    break
                except subprocess.TimeoutExpired:
                    events[disturb(run, rng)] += 1
            else:
                raise TimeoutError(f"the campaign did not finish:\n{errors.read_text()}")
        finally:
            run.kill()
        if run.returncode == 0:
            return
        if run.returncode > 0:
            events["failed commands"] += 1
            print(errors.read_text(), file=sys.stderr)


def disturb(run: subprocess.Popen[bytes], rng: random.Random) -> str:
    match event := rng.choice(["workers killed"] * 2 + ["resizes"] * 2 + ["clients killed"]):
        case "workers killed":
            with open_cluster("soak") as client:
                client.wait_for_workers(2)
                psutil.Process(rng.choice(sorted(client.run(os.getpid).values()))).kill()
        case "resizes":
            command("ctx", "resize", "bulk", rng.choice(["1", "2", "1:2"]), "--cluster", "soak").check_returncode()
        case _:
            run.kill()
    return event


def soak(minutes: float, folder: Path, scheduler: int) -> list[Row]:
    def quiet_run(out: Path) -> dict[str, float]:
        command("ctx", "resize", "bulk", "1:2", "--cluster", "soak").check_returncode()
        command("run", str(CAMPAIGN), "--cluster", "soak", "--out", str(out)).check_returncode()
        return holdings(scheduler)

    command("ctx", "create", "bulk", "--cluster", "soak").check_returncode()
    before, rng, events = quiet_run(folder / "quiet"), random.Random(0), Counter[str]()
    end, differences = time.monotonic() + 60 * minutes, []
    while time.monotonic() < end:
        events["campaigns"] += 1
        disturbed_run(out := folder / str(events["campaigns"]), rng, events, folder / "log")
        differences += [abs(np.load(out / file.name) / np.load(file) - 1).max() for file in folder.glob("quiet/*.npy")]
    after = quiet_run(folder / "again")  # New workers have then loaded what the old ones had.
    failed = events.pop("failed commands", 0)
    return [
        *(Row(what, count, "") for what, count in events.items()),
        Row("commands that failed", failed, "", 0, at_most=True),
        Row("largest relative difference from a quiet run", np.max(differences), "", 1e-6, at_most=True),
        *(
            Row(f"{what}, afterwards", after[what], "", round(1.1 * before[what]), True, f"{before[what]:.0f} before")
            for what in before
        ),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["HPCFLOW_STATE"] = folder
        started = json.loads(command("cluster", "start", "soak", "--workers", "2", "--device", "cpu", "--json").stdout)
        try:
            show(soak(float(sys.argv[1]) if sys.argv[1:] else 15, Path(folder), started["pid"]))
        finally:
            command("cluster", "stop", "soak")


if __name__ == "__main__":
    main()
