"""What a `shell` step's program prints and leaves behind."""

import contextvars
import os
import subprocess
import sys

import pytest

from hpcflow.ops.builtin.shell import Shell
from hpcflow.ops.user_code import run_command
from hpcflow.ops.user_code.step_task import TASK, StepError, StepTask


@pytest.mark.parametrize(("redirect", "words"), [("", "printed over 16 MiB"), (">&2", "printed over 1 MiB of errors")])
def test_a_program_that_prints_without_end_is_stopped(tmp_path, monkeypatch, redirect, words):
    """It stalls after 20 MB, so that a failure of this test fills no disk."""
    monkeypatch.setattr(run_command, "MAX_STDERR", 1 << 20, raising=False)
    op = Shell(run=["sh", "-c", f"yes | head -c 20000000 {redirect}; sleep 60"])
    context = contextvars.copy_context()
    context.run(TASK.set, StepTask("run", tmp_path, tmp_path / "scratch", timeout=10))
    with pytest.raises(StepError, match=words):
        context.run(run_command.run_command, **op.arguments())


def test_all_that_it_prints_arrives_and_what_it_leaves_running_holds_up_nothing(project):
    run = project.run("""
        steps:
          long: {op: shell, run: [sh, -c, 'seq 200000 >&2; seq 200000']}
          daemon: {op: shell, run: [sh, -c, 'sleep 60 & echo started'], timeout: 30}
          closed: {op: shell, run: [sh, -c, 'echo early; exec >&- 2>&-; sleep 0.2; echo late > out'], files: [out]}
        """)
    assert run.value("long.stdout").split() == [str(k + 1) for k in range(200000)]
    assert (run.value("daemon.stdout"), run.value("closed.out").read_text()) == ("started\n", "late\n")


def test_text_reaches_it_in_any_locale(project):
    project.write("\N{GREEK SMALL LETTER MU}.dat", "read")
    project.write(
        "flow.yaml",
        """
        hpcflow: 1
        steps:
          a: {op: shell, run: [echo, "β"]}
          b: {op: shell, run: [sh, -c, 'echo $$K $$(cat $1) > κ', sh, {file: μ.dat}], env: {K: λ}, files: {k: κ}}
        outputs: {a.txt: $a.stdout, b.txt: $b.k}
        """,
    )
    line = [sys.executable, "-m", "hpcflow_cli", "run", project.file, "--out", project.out, "--workers=1"]
    subprocess.run(line, env=os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}, check=True, capture_output=True)
    assert [(project.out / name).read_text("utf-8") for name in ("a.txt", "b.txt")] == ["β\n", "λ read\n"]


def test_a_file_may_be_kept_under_two_names(project):
    run = project.run("""
        steps:
          a: {op: shell, run: [sh, -c, 'echo 1 > x; ln -s x latest'], files: {one: x, again: x, link: latest}}
        """)
    assert [run.value(f"a.{part}").read_text() for part in ("one", "again", "link")] == ["1\n"] * 3


def test_a_folder_among_its_files(project):
    text = """
        params: {n: 1}
        steps:
          make:
            op: shell
            run: [sh, -c, 'mkdir -p d/deep d/empty none; echo $1 > d/deep/n$1; echo top > d/top', sh, $n]
            files: [d/, none, d/top]
          use: {op: shell, run: [sh, -c, 'cat "$1"/deep/*; ls "$2"', sh, $make.d, $make.none]}
        outputs: {copy: $make.d}
        """
    for n in (1, 2):
        assert project.run(text, {"n": n}).value("use.stdout") == f"{n}\n" and project.ran(text, {"n": n}) == {}
        copied = {str(path.relative_to(project.out / "copy")) for path in (project.out / "copy").rglob("*")}
        assert copied == {"deep", f"deep/n{n}", "empty", "top"}
    next(project.out.glob(".store/**/deep/n2")).unlink()
    assert project.ran(text, {"n": 2}) == {"make": 1}
