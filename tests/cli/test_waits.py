"""What the commands say of steps that wait, start again or cannot fit."""

import json
import subprocess
import sys

import pytest
from hpcflow_cli.printing import show_summary

import hpcflow
from hpcflow.workflow import write_report
from hpcflow.workflow.records.summary import last_summary
from tests.workflow.conftest import project  # noqa: F401


def test_plan_names_a_step_that_cannot_fit_this_machine(project):  # noqa: F811
    from distributed.system import MEMORY_LIMIT

    project.write("flow.yaml", "hpcflow: 1\nsteps: {big: {op: toy.fill, value: 1, memory: 9000000000000000}}")
    command = [sys.executable, "-m", "hpcflow_cli", "plan", "flow.yaml"]
    printed, as_json = (
        subprocess.run(command + more, cwd=project.folder, capture_output=True, text=True, check=True).stdout
        for more in ([], ["--json"])
    )
    complaint = f"'big' needs about 9,000,000.0 GB of memory, and this machine has {MEMORY_LIMIT / 1e9:,.1f} GB"
    assert complaint in printed and complaint in json.loads(as_json)["too_large"][0]


@pytest.mark.timeout(60)
def test_status_and_the_report_say_what_steps_wait_for(project, two_workers, capsys):  # noqa: F811
    flow = """
    contexts: {held: {}}
    steps:
      first: {op: toy.fill, value: 1, context: held}
      second: {op: toy.mean, array: $first.field}
    """
    expected = {"first": "the context 'held', which is paused", "second": "the results of 'first'"}

    def watch(summary):
        if (saved := last_summary(project.out)).waits == expected and len(saved.waited) == 2:
            show_summary(saved)
            held.resume()

    with hpcflow.context("held", paused=True, client=two_workers) as held:
        project.run(flow, watch=watch)
    printed, page = capsys.readouterr().out, write_report(project.out).read_text()
    assert all(f"{step} waits for {reason}" in printed for step, reason in expected.items())
    assert "the context &#39;held&#39;, which is paused" in page


def test_each_retry_is_told(project, capsys):  # noqa: F811
    (project.folder / "tries").mkdir()
    step = f"{{op: python, call: f.py:third_time, with: {{folder: {project.folder}/tries}}, retries: 3}}"
    show_summary(project.run(f"steps: {{flaky: {step}}}").summary)
    printed = capsys.readouterr().out
    assert [f"flaky failed, and starts again (retry {k} of 3)" in printed for k in (1, 2, 3)] == [True, True, False]
    assert "not yet" in printed
