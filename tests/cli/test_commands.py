import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from xml.etree import ElementTree

import pytest
from hpcflow_cli.main import app, main
from ruamel.yaml import YAML

from hpcflow import __version__
from hpcflow.workflow import run_workflow
from tests.workflow import toy

ROOT = Path(__file__).parents[2]
FLOW = """
hpcflow: 1
params: {word: a}
contexts: {bulk: {priority: 1}}
steps:
  x: {op: array.random, shape: [3], seed: 1}
  echo: {op: shell, run: [echo, $word], context: bulk}
outputs: {echo.txt: $echo.stdout, x.npy: $x}
"""


@pytest.fixture
def hpcflow(tmp_path, monkeypatch, capsys):
    """The command, in this process. It gives the exit code and all that was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hpcflow_cli.main._prepare_process", lambda: None)
    Path("flow.yaml").write_text(FLOW)

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["hpcflow", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    return call


@pytest.fixture
def ran(hpcflow, two_workers):
    for word in ("old", "a"):
        run_workflow("flow.yaml", {"word": word}, client=two_workers)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["run", "absent.yaml"], "cannot read the workflow"),
        (["run", "flow.yaml", "--set", "wrod=1"], "did you mean 'word'?"),
        (["run", "flow.yaml", "--set", "word"], "NAME=VALUE"),
        (["run", "flow.yaml", "--set", "word=[1"], "--set word:1:"),
        (["run", "flow.yaml", "--workers", "0"], "--workers"),
        (["run", "flow.yaml", "--out", "flow.yaml"], "cannot write to"),
        (["plan", "flow.yaml", "--graph", "dag.png"], "draws SVG"),
        (["plan", "flow.yaml", "--graph", "no/dag.svg"], "cannot write to"),
        (["status"], "none under results/"),
        (["clean", "."], "holds no run"),
        (["ops", "qcd.mesno"], "did you mean 'qcd.meson'?"),
        (["new", "poin"], "did you mean 'pion'?"),
    ],
)
def test_refusals_exit_with_2_and_leave_nothing(hpcflow, arguments, words):
    code, said = hpcflow(*arguments)
    assert code == 2 and words in said and not Path("results").exists()


def test_the_package_and_the_command_give_the_installed_version(hpcflow):
    assert __version__ == version("dask-hpcflow") and hpcflow("--version") == (0, f"hpcflow {__version__}\n")


def test_an_example_does_not_replace_a_folder(hpcflow):
    Path("pion.yaml").mkdir()
    code, said = hpcflow("new", "pion")
    assert code == 2 and "already here" in said


def test_check_points_at_the_mistake(hpcflow):
    Path("flow.yaml").write_text(FLOW.replace("seed", "sead"))
    code, said = hpcflow("check", "flow.yaml")
    place, line, caret, _ = said.splitlines()
    assert code == 2 and place.startswith("flow.yaml:6:37: unknown key") and line[caret.index("^") :].startswith("sead")
    assert json.loads(hpcflow("check", "flow.yaml", "--json")[1])["problems"][0]["column"] == 37


def test_plan_status_report_and_clean(hpcflow, ran):
    assert 'run: ["echo", "a"] -> ["echo", "b"]' in hpcflow("plan", "flow.yaml", "--set=word=b", "--graph=dag.svg")[1]
    assert {"1 of 1 to run", "stored"} <= set(ElementTree.parse("dag.svg").getroot().itertext())
    assert json.loads(hpcflow("status", "--json")[1])["state"] == "done"
    assert hpcflow("report", "flow.yaml") == (0, "wrote results/flow/report.html\n")
    for arguments, words in (
        [[], "would free"],
        [[], "results of echo"],
        [["--yes"], "freed"],
        [[], "nothing to free"],
    ):
        assert words in hpcflow("clean", "results/flow", *arguments)[1]
    assert "0 points to run" in hpcflow("plan", "flow.yaml")[1]
    hpcflow("clean", "--all", "--yes")
    assert "2 points to run" in hpcflow("plan", "flow.yaml")[1] and Path("results/flow/x.npy").exists()


def test_commands_that_compute_nothing_import_neither_dask_nor_llvm(ran):
    script = f"""if True:
        import sys
        from hpcflow_cli.main import app
        app(["--help"], standalone_mode=False)
        assert not {{"numpy", "pydantic", "rich"}} & set(sys.modules)
        examples = {[str(path) for path in ROOT.glob("workflows/*.yaml")]}
        site = ["--cluster", {str(ROOT / "workflows/profiles/slurm_gpu.yaml")!r}]
        plans = [["plan", path, *more] for path in examples for more in (["--json"], [*site, "--json"])]
        for line in [["run", "flow.yaml"], ["ops"], *plans, ["plan", "flow.yaml", "--out", "new", *site]]:
            app(line, standalone_mode=False)
            assert not {{"dask", "distributed", "llvmlite"}} & set(sys.modules), line
        """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and "with nothing to compute" in done.stdout, done.stderr


def test_new_writes_examples_that_fit_the_schema_and_overwrites_nothing(hpcflow):
    jsonschema = pytest.importorskip("jsonschema")
    validator = jsonschema.Draft202012Validator(schema := json.loads(hpcflow("schema")[1]))
    validator.check_schema(schema)
    for path in ROOT.glob("workflows/*.yaml"):
        assert hpcflow("new", path.stem)[0] == 0
        validator.validate(YAML(typ="safe").load(Path(path.name)))
    for wrong in (FLOW.replace("seed", "sead"), FLOW.replace("[3]", "[a]"), FLOW.replace("op: shell", "op: shel")):
        assert not validator.is_valid(YAML(typ="safe").load(wrong))
    assert hpcflow("check", "pion.yaml")[0] == 0
    Path("pion.yaml").write_text("mine")
    assert hpcflow("new", "pion")[0] == 2 and Path("pion.yaml").read_text() == "mine"


def test_the_reference_pages_are_current(hpcflow):
    page = hpcflow("ops", "--markdown")[1]
    assert (ROOT / "docs/ops.md").read_text() == page, "run: hpcflow ops --markdown > docs/ops.md"
    manual = (ROOT / "docs/commands.md").read_text()
    assert all(f"hpcflow {command.callback.__name__}" in manual for command in app.registered_commands)


def test_the_shell_completes_ops(hpcflow, monkeypatch):
    for name, value in {
        "_HPCFLOW_COMPLETE": "complete_bash",
        "COMP_WORDS": "hpcflow ops array.",
        "COMP_CWORD": "2",
    }.items():
        monkeypatch.setenv(name, value)
    assert hpcflow()[1].split() == ["array.load", "array.random"]


def test_doctor(tmp_path):
    done = subprocess.run([sys.executable, "-m", "hpcflow_cli", "doctor", "--json"], capture_output=True, cwd=tmp_path)
    checks = json.loads(done.stdout)
    assert done.returncode == 0 and checks["cluster"]["state"] == checks["cpu"]["state"] == "ok"
    assert [checks[f"CPU {route}"]["state"] for route in ("tasks", "connections", "shared-memory")] == ["ok"] * 3
    assert not list(tmp_path.iterdir())


def test_the_doctor_fails_on_a_cluster_that_is_not_there(tmp_path):
    (tmp_path / "site.yaml").write_text("kind: scheduler\nfile: nowhere.json\ntimeout: 1s")
    command = [sys.executable, "-m", "hpcflow_cli", "doctor", "--json", "--cluster", "site.yaml"]
    done = subprocess.run(command, capture_output=True, cwd=tmp_path)
    assert done.returncode == 1 and "nowhere.json" in json.loads(done.stdout)["cluster"]["detail"]


def test_a_terminal_sees_bars_with_a_jobs_progress(tmp_path):
    toy.install(tmp_path)
    steps = "{fill: {op: toy.fill, value: 1}, add: {op: toy.add, array: $fill.field, steps: 5, pause: 0.2}}"
    (tmp_path / "flow.yaml").write_text(f"hpcflow: 1\nsteps: {steps}")
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "hpcflow_cli", "run", "flow.yaml", "--json"]
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with suppress(OSError):
            while chunk := os.read(reader, 4096):
                shown += chunk
        os.close(reader)
        assert json.load(process.stdout)["state"] == "done"
    assert "━" in shown.decode() and re.search(r"add .*step \d", shown.decode())
