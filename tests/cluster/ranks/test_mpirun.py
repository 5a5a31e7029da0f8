"""Commands and scripts under `mpirun`, on this machine."""

import json
import os
import shutil
import signal

import psutil
import pytest

from tests.cluster.launching import ENDLESS_JOB, HPCFLOW, PYTHON, QUICKLY, RUN
from tests.cluster.site import wait_for
from tests.hosts import MPIRUN

pytestmark = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun, from Debian's openmpi-bin")

SCRIPT = """
import json, os, sys
import hpcflow

def rank():
    from hpcflow.cluster import mpi_world
    world = mpi_world.current()
    return world.rank, world.size, world.id, os.environ.get("CUDA_VISIBLE_DEVICES")

for _ in range(2):
    with hpcflow.local_cluster(device=sys.argv[1]) as client:
        print("found", json.dumps(sorted(client.run(rank).values())))
sys.exit(int(sys.argv[2]))
"""


LEAVES_A_GANG_RUNNING = """
import asyncio, os, time
import numpy as np
import hpcflow
from hpcflow.program import Exchange, Message, Part, Program, Run
from hpcflow.program.driver.on_cluster import Driver

def dawdle(block):
    open(f"began{block.index}", "w").close()
    time.sleep(100 * block.index)

def job():
    phases = [Run(dawdle), *Exchange([Message(Part(1, "x"), Part(0, "y"))]).phases]
    yield Program("wait", 2, phases, {name: [np.ones(4)] * 2 for name in "xy"}, transport="mpi")

client = hpcflow.local_cluster(device="cpu")
asyncio.run_coroutine_threadsafe(Driver(client, "gang").run(job), client.loop.asyncio_loop)
while not (os.path.exists("began0") and os.path.exists("began1")):
    time.sleep(0.05)
"""


RECORDS_WHAT_MPI_CARRIES = """
import os, sys

if "worker_main" in str(sys.orig_argv):
    import pickle, mpi4py
    mpi4py.rc(initialize=False, finalize=False)
    from mpi4py import MPI
    MPI.Init_thread()

    def dumps(*arguments):
        with open(f"sent{os.getpid()}", "ab") as file:
            file.write(data := pickle.dumps(*arguments))
        return data

    MPI.pickle.__init__(dumps, pickle.loads)
"""


def mpirun(ranks, *words):
    return [*MPIRUN, "-n", ranks, *words]


def found_in(printed):
    return [json.loads(line.removeprefix("found")) for line in printed.splitlines() if line.startswith("found")]


def test_the_ranks_make_one_run_and_steps_can_launch_their_own(folder):
    (folder.path / "inner.yaml").write_text("hpcflow: 1\nsteps: {a: {op: shell, run: [echo]}}")
    inner = [*HPCFLOW, "run", str(folder.path / "inner.yaml"), "--workers", "1", "--device", "cpu"]
    steps = {"mpi": [*MPIRUN, "-n", "2", "printenv", "OMPI_COMM_WORLD_SIZE"], "inner": inner}
    outputs = {"said.json": {name: f"${name}.stdout" for name in steps}}
    steps = {name: {"op": "shell", "run": words} for name, words in steps.items()}
    folder.flow(f"steps: {json.dumps(steps)}\noutputs: {json.dumps(outputs)}")
    printed = folder.run(mpirun(3, *RUN, "--device", "cpu"))
    assert printed.count("running on 3 CPU workers") == printed.count("wrote out/said.json") == 1
    said = folder.result("said.json")
    assert str(said["mpi"]).split() == ["2", "2"] and "on 1 CPU worker" in said["inner"]
    assert folder.run(mpirun(3, *RUN)).count("with nothing to compute") == 1
    assert folder.run(mpirun(3, *HPCFLOW, "check", "flow.yaml")).count("no mistakes") == 1
    assert not list(folder.scratch.glob("hpcflow-*"))


@pytest.mark.parametrize(
    ("step", "more", "code", "said"),
    [
        ("{op: shell, run: ['false']}", [], 1, "a failed:"),
        ("{op: shel}", [], 2, "did you mean 'shell'"),
        ("{op: shell, run: [echo]}", ["--workers", 3], 2, "started 2 ranks, each of which is a worker, but 3"),
    ],
)
def test_a_failure_is_told_once_and_gives_its_exit_status(folder, step, more, code, said):
    folder.flow(f"steps: {{a: {step}}}")
    assert folder.run(mpirun(2, *RUN, *more), code).count(said) == 1


def test_a_script_runs_once_with_a_worker_for_each_rank(folder):
    first, second = found_in(folder.run(mpirun(2, *PYTHON, "-c", SCRIPT, "cpu", 7), 7))
    assert first == second and [each[:3] for each in first] == [[rank, 2, first[0][2]] for rank in range(2)]


def test_mpi_ends_in_order_while_a_member_waits_in_it(folder):
    assert "MPI" not in folder.run(mpirun(2, *PYTHON, "-c", LEAVES_A_GANG_RUNNING))


def test_a_script_need_not_close_its_client(folder):
    script = "import hpcflow; client = hpcflow.local_cluster(device='cpu'); print(client.submit(abs, -1).result())"
    assert folder.run(mpirun(2, *PYTHON, "-c", script)) == "1\n"


def test_mpi_never_carries_the_key_as_it_is(folder):
    (folder.path / "sitecustomize.py").write_text(RECORDS_WHAT_MPI_CARRIES)
    script = "import hpcflow; print(hpcflow.local_cluster(device='cpu').security.tls_worker_key)"
    lines = folder.run(mpirun(2, *PYTHON, "-c", script)).splitlines()
    sent = b"".join(path.read_bytes() for path in folder.path.glob("sent*"))
    assert "PRIVATE KEY" in lines[0] and len(sent) > 2 * len("".join(lines)), "both ranks' options were recorded"
    assert lines[5].encode() not in sent


def test_a_script_that_has_started_mpi_is_refused(folder):
    script = "from mpi4py import MPI; import hpcflow, sys; sys.tracebacklimit = 0; hpcflow.local_cluster()"
    assert folder.run(mpirun(2, *PYTHON, "-c", script), None).count("this script has started MPI") == 1


def test_a_first_cluster_on_another_thread_is_refused(folder):
    script = "import hpcflow, sys; from concurrent.futures import ThreadPoolExecutor as Pool; "
    script += "sys.exit(str(Pool().submit(hpcflow.local_cluster).exception()))"
    assert folder.run(mpirun(2, *PYTHON, "-c", script), None).count("only a script's main thread") == 1


def test_the_step_that_crashes_a_rank_is_named(folder):
    (folder.path / "f.py").write_text("import os\ndef crash():\n    os._exit(3)")
    folder.flow("steps: {fragile: {op: python, call: 'f.py:crash'}}")
    assert "A lost rank ends the run. It was working on fragile." in folder.run(mpirun(2, *RUN), None)


def test_after_a_step_has_crashed_a_rank_the_same_command_goes_on(folder):
    (folder.path / "f.py").write_text("import ctypes\ndef f(k):\n    return k or ctypes.string_at(0)")
    mean = "{op: stats.mean, values: $x, over: k, allow_missing: 1}"
    steps = f"{{x: {{op: python, call: 'f.py:f', with: {{k: $k}}}}, mean: {mean}}}"
    folder.flow(f"sweep: {{k: [0, 1, 2, 6]}}\nsteps: {steps}\noutputs: {{mean.json: $mean.value}}")
    command = mpirun(2, *RUN, "--device", "cpu")
    assert "the cluster has none" not in folder.run(command, None)
    for _ in range(2):  # A failure is not stored, so each run tries that point again.
        printed = folder.run(command)
        assert "killed by signal 11" in printed and "\x1b" not in printed
        assert folder.result("mean.json") == 3


def test_a_script_runs_its_workflow_once(folder):
    folder.flow("steps: {a: {op: shell, run: [echo]}}")
    script = "import hpcflow; print('ran on', hpcflow.workflow.run_workflow('flow.yaml', device='cpu').summary.cluster)"
    assert folder.run(mpirun(2, *PYTHON, "-c", script)) == "ran on 2 CPU workers\n"


@pytest.mark.gpu
@pytest.mark.simulated
def test_each_rank_has_its_own_gpu(folder):
    [ranks, _] = found_in(folder.run(mpirun(2, *PYTHON, "-c", SCRIPT, "auto", 0)))
    assert [each[3] for each in ranks] == ["0,1", "1,0"]


def test_without_mpi4py_there_is_one_message(folder):
    hidden = "import sys; sys.modules['mpi4py'] = None; from hpcflow_cli.main import main; main()"
    folder.flow("steps: {a: {op: shell, run: [echo]}}")
    printed = folder.run(mpirun(3, *PYTHON, "-c", hidden, "run", "flow.yaml"), 2)
    assert printed.count("hpcflow needs mpi4py") == 1 and not (folder.path / "results").exists()


def test_under_the_launcher_of_another_mpi_there_is_one_message(folder):
    """Open MPI ignores the variables of MPICH's launcher, so each rank finds itself alone."""
    folder.flow("steps: {a: {op: shell, run: [echo]}}")
    first, second = (folder.start(RUN, PMI_RANK=str(rank), PMI_SIZE="2") for rank in range(2))
    assert "started 2 ranks, but they cannot form one MPI world: mpi4py uses Open MPI" in folder.finish(first, 2)
    assert folder.finish(second) == "" and not (folder.path / "out").exists()


def test_ranks_with_different_arguments_are_refused_unless_they_are_to_run_apart(folder):
    folder.flow("steps: {a: {op: shell, run: [echo]}}")
    each = mpirun(2, "sh", "-c", '"$@"$OMPI_COMM_WORLD_RANK --workers 1 --device cpu', "sh", *RUN)
    assert folder.run(each, 2).count("their arguments differ") == 1
    assert folder.run(each, HPCFLOW_RANKS="apart").count("done in") == 2


def test_a_worker_that_dies_ends_the_run_and_the_same_command_resumes(folder):
    folder.flow(ENDLESS_JOB)
    command = mpirun(2, *RUN, "--device", "cpu", "--checkpoint", 0)
    launcher = folder.start(command)
    wait_for(folder.checkpoints)
    started = psutil.Process(launcher.pid).children(recursive=True)
    [worker] = [p for p in started if "worker_main" in str(p.cmdline()) and p.environ()["OMPI_COMM_WORLD_RANK"] == "1"]
    worker.kill()
    printed = folder.finish(launcher, None)
    assert f"on {os.uname().nodename}, which ended. A lost rank ends the run" in printed and "by SIGKILL" in printed
    assert "starts again" not in printed
    wait_for(lambda: not any(p.is_running() and p.status() != "zombie" for p in started))
    assert not list(folder.scratch.glob("hpcflow-*"))
    folder.run([*command, *QUICKLY])
    assert folder.result("mean.json") == 62 and folder.provenance()["add"]["resumed"]


@pytest.mark.parametrize(
    ("launcher", "number", "code"),
    [(mpirun(2), signal.SIGUSR1, 75), ([], signal.SIGUSR2, 75), ([], signal.SIGTERM, 130)],
)
def test_a_signal_has_the_run_checkpoint_and_exit(folder, launcher, number, code):
    folder.flow(ENDLESS_JOB)
    process = folder.start([*launcher, *RUN, "--device", "cpu"], PBS_JOBID="1")
    folder.wait_until_adding()
    # Without a launcher, a queue signals every process of the job.
    for each in [process, *([] if launcher else psutil.Process(process.pid).children(recursive=True))]:
        each.send_signal(number)
    assert "the same command goes on from here" in folder.finish(process, code, seconds=25)
    folder.run([*RUN, *QUICKLY, "--device", "cpu"])
    assert folder.result("mean.json") == 62 and folder.provenance()["add"]["resumed"]
