"""A queue's signal reaches every process of a job, and so the programs of its steps."""

import os
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.cluster.launching import PYTHON, RUN, TIDY_SCRIPT
from tests.cluster.site import wait_for

LOCAL = [*RUN, "--workers", 1, "--device", "cpu"]
WARN = f"os.kill(os.getpid(), {signal.SIGUSR1:d})"
FUNCTION = """
import subprocess
def count(script):
    return subprocess.run(["sh", script, "0"], stdout=subprocess.PIPE, text=True).stdout
"""
TIDY = "{op: shell, run: [sh, {file: count.sh}, '0']}"
FAILING = "{op: shell, run: [sh, {file: count.sh}, '1']}"
ISOLATED = "{op: python, call: 'f.py:count', with: {script: {file: count.sh}}, timeout: 900}"


def start(folder, step, monkeypatch):
    """The command of a job and the step's program, which gives 18 on a signal, and 60 if it runs a second time."""
    mark = folder.scratch / "mark"
    monkeypatch.setenv("MARK", str(mark))
    (folder.path / "count.sh").write_text(TIDY_SCRIPT)
    (folder.path / "f.py").write_text(FUNCTION)
    folder.flow(f"steps: {{a: {step}}}\noutputs: {{a.json: $a{'.stdout' * ('shell' in step)}}}")
    process = folder.start(LOCAL, PBS_JOBID="1")
    wait_for(mark.exists)
    return process, psutil.Process(int(mark.read_text()))


def signal_job(process, program, number):
    """The worst order: the program has ended before the others hear of the signal. The command gets none."""
    others = psutil.Process(process.pid).children(recursive=True)
    time.sleep(2)
    program.send_signal(number)
    wait_for(lambda: not program.is_running())
    for each in others:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(number)


@pytest.mark.parametrize("step", [TIDY, FAILING, ISOLATED], ids=["tidy", "failing", "isolated"])
def test_a_step_runs_again_if_only_its_workers_job_is_signalled(folder, monkeypatch, step):
    process, program = start(folder, step, monkeypatch)
    signal_job(process, program, signal.SIGUSR1)
    assert "a starts again: SIGUSR1 came while it ran" in folder.finish(process)
    assert int(folder.result("a.json")) == 60


@pytest.mark.parametrize(("step", "number", "code"), [(TIDY, signal.SIGUSR1, 75), (FAILING, signal.SIGTERM, 130)])
def test_the_end_of_a_signalled_program_is_not_its_steps_outcome(folder, monkeypatch, step, number, code):
    process, program = start(folder, step, monkeypatch)
    signal_job(process, program, number)
    process.send_signal(number)
    assert "failed" not in folder.finish(process, code) and not folder.provenance()
    folder.run(LOCAL)
    assert int(folder.result("a.json")) == 60


def test_a_warning_while_the_run_is_planned_gives_the_status_75(folder):
    (folder.path / "flow.yaml").write_text("hpcflow: 1\nsteps: {a: {op: shell, run: [echo]}}")
    hook = f"lambda event, arguments: event == 'open' and str(arguments[0]).endswith('flow.yaml') and {WARN}"
    script = f"import os, sys; sys.addaudithook({hook}); from hpcflow_cli.main import main; main()"
    assert folder.run([*PYTHON, "-c", script, "run", "flow.yaml"], os.EX_TEMPFAIL) == ""


def test_formulas_that_were_written_during_a_signal_are_not_stored(folder):
    """The function of `qcd.measure` runs in the command itself."""
    program = "subprocess.check_output('kill -USR1 $PPID; echo 18', shell=True)"
    (folder.path / "f.py").write_text(f"import subprocess\ndef count():\n    return int({program})")
    folder.flow("steps: {a: {op: qcd.measure, call: 'f.py:count'}}\noutputs: {a.json: $a}")
    folder.run(LOCAL, os.EX_TEMPFAIL, PBS_JOBID="1")
    assert not folder.provenance()
