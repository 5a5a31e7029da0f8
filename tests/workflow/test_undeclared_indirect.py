"""Inputs that no open file and no argument shows: code that is run by name, files that are missing, and variables."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import h5py
import pytest

import hpcflow
from hpcflow.ops.code_hashing.installed_software import is_installed
from hpcflow.workflow import run_workflow

CODE = """
    import glob, importlib, importlib.util, os, runpy
    from pathlib import Path
    HERE = Path(__file__).resolve().parent
    def executed():
        exec((HERE / "settings.py").read_text(), names := {})
        return names["N"]
    def by_path(): return runpy.run_path(str(HERE / "settings.py"))["N"]
    def by_spec():
        spec = importlib.util.spec_from_file_location("any", HERE / "settings.py")
        spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
        return module.N
    def read(path): return int(Path(path).read_text())
    def exists(): return 22 if (HERE / "override.txt").exists() else 1
    def is_file(): return 22 if os.path.isfile(HERE / "override.txt") else 1
    def access(): return 22 if os.access(HERE / "override.txt", os.R_OK) else 1
    def is_dir(): return 22 if (HERE / "later").is_dir() else 1
    def globbed(): return 22 if glob.glob(f"{HERE}/later/*.txt") else 1
    def dotted(): return 22 if os.listdir(HERE / "listed") else 1
    def size(): return 22 if os.path.getsize(HERE / "deep/er/n.txt") > 1 else 1
    """


def python(project, function, **given):
    return {"op": "python", "call": f"{project.folder}/g.py:{function}", "with": given}


def numbers(project, steps, client):
    """Each step's number. A second run must find nothing to do."""
    run = run_workflow({"steps": steps}, out=project.out, client=client)
    assert not run_workflow({"steps": steps}, out=project.out, client=client).summary.cluster
    return {name: int(run.value(name + ".stdout" * (step["op"] == "shell"))) for name, step in steps.items()}


def test_files_that_are_run_hidden_or_missing(project, two_workers, request):
    memory = Path(tempfile.mkdtemp(dir="/dev/shm"))
    request.addfinalizer(lambda: shutil.rmtree(memory))
    here = project.folder
    project.write("g.py", CODE)
    project.write("maybe.sh", 'cd "$(dirname "$0")"; if [ -f override.txt ]; then echo 22; else echo 1; fi')
    project.write("empty.sh", 'test -s "$(dirname "$0")/empty" && echo 22 || echo 1')
    project.write(
        "maybe.py", "import os; print(22 if os.path.exists(os.path.dirname(__file__) + '/override.txt') else 1)"
    )
    project.write("imports.py", "from lab import inner\nprint(inner.N)")
    project.write("library/lab/__init__.py", "")
    project.write("library/lab/inner.py", "from .leaf import N")
    project.write("empty", "")
    (here / "listed").mkdir()
    names = ["executed", "by_path", "by_spec", "exists", "is_file", "access", "is_dir", "globbed", "dotted", "size"]
    steps = {name: python(project, name) for name in names}
    steps["hidden"] = python(project, "read", path=f"{here}/.data/n.txt")
    steps["memory"] = python(project, "read", path=f"{memory}/n.txt")
    commands = {
        "sh_hidden": ["sh", "-c", f"cat {here}/.data/n.txt"],
        "sh_memory": ["cat", f"{memory}/n.txt"],
        "sh_missing": ["sh", f"{here}/maybe.sh"],
        "sh_inline": ["sh", "-c", f"cat {here}/override.txt 2> /dev/null || echo 1"],
        "sh_empty": ["sh", f"{here}/empty.sh"],
        "sh_deep": ["grep", "-rh", ".", f"{here}/deep"],
        "sh_python": [sys.executable, "-BS", f"{here}/maybe.py"],
        "sh_imports": ["env", f"PYTHONPATH={here}/library", sys.executable, "-BS", f"{here}/imports.py"],
    }
    steps |= {name: {"op": "shell", "run": run} for name, run in commands.items()}
    for value in (1, 22):
        for name in (".data/n.txt", "deep/er/n.txt", memory / "n.txt"):
            project.write(name, str(value))
        for name in ("settings.py", "library/lab/leaf.py"):
            project.write(name, f"N = {value}")
        for name in ("override.txt", "later/a.txt", "listed/.a", "empty") * (value > 1):
            project.write(name, str(value))
        assert numbers(project, steps, two_workers) == dict.fromkeys(steps, value)


def test_files_behind_an_hdf5_file_and_those_that_scipy_opens(project, two_workers):
    project.write(
        "g.py",
        """
        import h5py
        def read(path, name):
            with h5py.File(path) as file: return int(file[name][0])
        """,
    )
    project.write("m.py", "import scipy.io\ndef f(path): return int(scipy.io.mmread(path)[0, 0])")
    with h5py.File(project.folder / "front.h5", "w") as file:
        file["link"] = h5py.ExternalLink("link.h5", "x")
        for name in ("virtual", "late"):
            layout = h5py.VirtualLayout((1,), int)
            layout[:] = h5py.VirtualSource(f"{name}.h5", "x", (1,))
            file.create_virtual_dataset(name, layout, fillvalue=1)
    front = {"file": f"{project.folder}/front.h5"}
    steps = {name: python(project, "read", path=front, name=name) for name in ("link", "virtual", "late")}
    steps["matrix"] = {"op": "python", "call": f"{project.folder}/m.py:f", "with": {"path": f"{project.folder}/m.mtx"}}
    for value in (1, 22):
        project.write("m.mtx", f"%%MatrixMarket matrix array real general\n1 1\n{value}\n")
        for name in ("link", "virtual", "late")[: 2 + (value > 1)]:
            with h5py.File(project.folder / f"{name}.h5", "w") as file:
                file["x"] = [value]
        assert numbers(project, steps, two_workers) == dict.fromkeys(steps, value)


def test_a_file_that_changes_before_a_function_opens_it(project):
    """The new time stands in for a user who saves the file just after the step began."""
    project.write("n.txt", "1")
    project.write(
        "g.py",
        """
        import os, time
        from pathlib import Path
        def f():
            time.sleep(0.05)
            os.utime(path := Path(__file__).with_name("n.txt"))
            return path.read_text()
        """,
    )
    assert project.run("steps: {a: {op: python, call: g.py:f}}").value("a") == "1" and project.ran() == {}
    project.write("n.txt", "2")
    assert project.run().value("a") == "2"


@pytest.mark.parametrize("name", ["/usr/workspace/me/x", "/usr/local/data/x", "/dev/shm/x", "/run/media/me/x"])
def test_users_keep_data_among_the_systems_folders(name):
    assert not is_installed(name) and is_installed("/usr/lib/x") and is_installed("/dev/urandom")


def test_all_of_hpcflow_is_installed_software_even_in_a_checkout():
    assert is_installed(hpcflow.__file__)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_names_inside_a_compiled_program(project, monkeypatch):
    project.write(
        "solver.c",
        f"""
        #include <stdio.h>
        #include <stdlib.h>
        int main(void) {{
            int n = 0;
            fscanf(fopen("{project.folder}/tables/basis", "r"), "%d", &n);
            return printf("%d", getenv("SOLVER_SCALE") ? 0 : n) < 0;
        }}
        """,
    )
    subprocess.run(["cc", "-o", "solver", "solver.c"], cwd=project.folder, check=True)
    for value in "12":
        project.write("tables/basis", value)
        assert project.run("steps: {a: {op: shell, run: [./solver]}}").value("a.stdout") == value
    assert project.ran() == {}
    monkeypatch.setenv("SOLVER_SCALE", "2")
    assert project.plan()["a"].reasons == {"$SOLVER_SCALE changed": 1}


def test_a_module_that_is_imported_by_name(project, tmp_path_factory):
    (library := tmp_path_factory.mktemp("library") / "chosen_by_name.py").write_text("N = 1")
    project.write(
        "g.py",
        f"""
        import importlib, sys
        sys.path.append("{library.parent}")
        def f(k): return importlib.import_module("chosen_by_name").N
        """,
    )
    text = "sweep: {k: [1, 2, 3, 4]}\nsteps: {a: {op: python, call: g.py:f, with: {k: $k}}}"
    assert project.ran(text, client=None, workers=1) == {"a": 4}
    library.write_text("N = 22")
    assert project.plan()["a"].to_run == 4


def test_a_file_that_is_edited_under_a_program(project):
    """The scripts stand in for a user who saves a file while the step runs, and for a log that is not named as one."""
    project.write("deck.in", "1")
    project.write("edit", "2")
    project.write("edited.sh", 'cd "$(dirname "$0")"; cat deck.in; [ ! -e edit ] || mv edit deck.in')
    text = "steps: {a: {op: shell, run: [sh, {file: edited.sh}]}}"
    with pytest.warns(UserWarning, match="deck.in changed while"):
        assert project.run(text).value("a.stdout") == "1"
    assert project.run().value("a.stdout") == "2" and project.ran() == {}
    project.write("state.txt", "")
    project.write("writes.sh", 'cd "$(dirname "$0")"; truncate -s +1 state.txt')
    with pytest.warns(UserWarning, match="state.txt changed while"):
        project.run(text.replace("edited", "writes"))
    assert [project.ran(), project.ran()] == [{"a": 1}, {}]


def test_what_steps_write_through_libraries_and_programs_is_no_input(project):
    project.write(
        "g.py",
        """
        import importlib.metadata, os, sqlite3, subprocess, tempfile
        from pathlib import Path
        HERE = Path(__file__).resolve().parent
        def library(k, n):
            os.makedirs(HERE / "figures", exist_ok=True)
            importlib.metadata.entry_points(group="none")
            sqlite3.connect(HERE / f"table{k}.db").execute(f"pragma user_version = {n}").connection.close()
        def program(n):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "in").write_text("1")
                subprocess.run("cat in > out", shell=True, cwd=folder, check=True)
                return Path(folder, "out").read_text()
        """,
    )
    project.write("grow.sh", 'truncate -s +1 "$(dirname "$0")/state.bin"')
    text = """
        params: {n: 1}
        sweep: {k: [1, 2, 3]}
        steps:
          program: {op: python, call: g.py:program, with: {n: $n}}
          library: {op: python, call: g.py:library, with: {k: $k, n: $n}}
          script: {op: shell, run: [sh, {file: grow.sh}, $n]}
        """
    for n in (1, 2):
        assert project.ran(text, {"n": n}, client=None, workers=1) == {"program": 1, "library": 3, "script": 1}
        assert project.ran(text, {"n": n}) == {}


def test_looking_for_what_is_missing_does_not_tie_a_result_to_its_folder(project, tmp_path_factory, two_workers):
    project.write("maybe.sh", 'cat "$(dirname "$0")/override.txt" 2> /dev/null || echo ${FALLBACK:-1}')
    project.run("steps: {a: {op: shell, run: [sh, {file: maybe.sh}]}}")
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    assert not run_workflow(copy / "flow.yaml", out=copy / "out", client=two_workers).summary.cluster
    (copy / "override.txt").write_text("2")
    assert run_workflow(copy / "flow.yaml", out=copy / "out", client=two_workers).value("a.stdout") == "2"


def test_variables_that_a_step_reads(project, monkeypatch):
    project.write(
        "g.py",
        """
        import os
        def scale(): return os.environ.get("SCALE", "1")
        def named(name): return os.getenv(name, "1")
        def neither(): return os.environ.get("SLURM_JOB_ID")
        """,
    )
    project.write("scale.sh", "echo ${SCALE:-1}")
    project.write("data.sh", "cat $DATA/n; echo $TMPDIR > /dev/null")
    for name, value in {"a/n": "1", "b/n": "2", "a/tool": "#!/bin/sh\necho 1", "b/tool": "#!/bin/sh\necho 2"}.items():
        project.write(name, value)
        (project.folder / name).chmod(0o755)
    text = """
        steps:
          scale: {op: python, call: g.py:scale}
          named: {op: python, call: g.py:named, with: {name: SCALE}}
          neither: {op: python, call: g.py:neither}
          script: {op: shell, run: [sh, {file: scale.sh}]}
          printed: {op: shell, run: [sh, -c, 'printenv SCALE || echo 1']}
          data: {op: shell, run: [sh, {file: data.sh}]}
          tool: {op: shell, run: [tool]}
        """
    parts = ["scale", "named", "script.stdout", "printed.stdout", "data.stdout", "tool.stdout"]
    for value, folder in ((1, "a"), (2, "b")):
        monkeypatch.setenv("DATA", str(project.folder / folder))
        monkeypatch.setenv("PATH", str(project.folder / folder), prepend=":")
        monkeypatch.setenv("SLURM_JOB_ID", str(value))
        run = project.run(text, client=None, workers=1) if value == 1 else project.run(client=None, workers=1)
        assert [int(run.value(part)) for part in parts] == [value] * len(parts)
        assert run.summary.steps["neither"].ran == (value == 1) and project.ran() == {}
        monkeypatch.setenv("SCALE", "2")
    project.write("b/n", "3")
    assert {name for name, step in project.plan().items() if step.to_run} == {"data"}


def test_the_jobs_of_an_array_do_not_take_each_others_results(project, monkeypatch):
    project.write("g.py", "import os\ndef index(): return os.environ['SLURM_ARRAY_TASK_ID']")
    project.write("index.sh", "echo $SGE_TASK_ID")
    text = "steps: {slurm: {op: python, call: g.py:index}, sge: {op: shell, run: [sh, {file: index.sh}]}}"
    for index in (1, 2):
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", str(index))
        monkeypatch.setenv("SGE_TASK_ID", str(index))
        run = project.run(text, client=None, workers=1)
        assert int(run.value("slurm")) == int(run.value("sge.stdout")) == index


def test_the_modules_that_a_python_program_imports(project, tmp_path_factory, monkeypatch):
    library = tmp_path_factory.mktemp("library")
    (library / "tool.py").write_text("from constants import N\nprint(N)")
    monkeypatch.setenv("PYTHONPATH", str(library), prepend=":")
    for value in ("1", "22"):
        (library / "constants.py").write_text(f"N = {value}")
        text = f"steps: {{a: {{op: shell, run: [{sys.executable}, -B, -m, tool]}}}}"
        assert project.run(text, client=None, workers=1).value("a.stdout") == f"{value}\n"


def test_a_folder_that_programs_write_under_is_no_input(project):
    for name in "ab":
        (project.folder / "results" / name).mkdir(parents=True)
    script = """'cp /dev/null "$1/$2/copy"'"""
    step = f"{{op: shell, run: [sh, -c, {script}, sh, {project.folder}/results, $k]}}"
    assert [project.ran(f"sweep: {{k: [a, b]}}\nsteps: {{a: {step}}}"), project.ran()] == [{"a": 2}, {}]


def test_env_sets_variables_and_counts_in_the_key(project):
    project.write("g.py", "import os\nAT_IMPORT = os.getenv('ID')\ndef f(): return [AT_IMPORT, os.getenv('SUM')]")
    project.write("table.txt", "one")
    text = """
        params: {id: 0043}
        steps:
          sum: {op: python, call: f.py:add, with: {a: 1, b: 2}}
          function: {op: python, call: g.py:f, env: {ID: $id, SUM: $sum}}
          bare: {op: python, call: g.py:f}
          program: {op: shell, run: [sh, -c, 'echo $$ID $$V; cat $$T'], env: {ID: $id, V: 1.10, T: {file: table.txt}}}
        """
    run = project.run(text)
    assert [run.value("function"), run.value("bare")] == [["0043", "3"], [None, None]]
    assert run.value("program.stdout") == "0043 1.10\none"
    assert project.plan(values={"id": 44})["program"].reasons == {'ID: "0043" -> 44': 1}
    project.write("table.txt", "two")
    assert project.ran() == {"program": 1}
    problems = project.problems("steps: {a: {op: shell, run: [env], env: {A=B: 1, LIST: [1, 2], NONE: null}}}")
    assert [problem.message.split(" but ")[0] for problem in problems] == [
        "'A=B' cannot name a variable: use letters, digits and '_'",
        "a variable holds one text, number or file,",
        "an argument is text, a number, a file or a list of them,",
    ]


def test_names_that_start_above_a_script_or_with_an_argument(project, two_workers):
    here, python = project.folder, [sys.executable, "-BS"]
    project.write("bin/up.sh", 'ROOT=$(dirname "$0")/..\ncat $ROOT/data/cfg_$1.txt')
    project.write("bin/suffix.py", "import sys; print(open(sys.argv[1] + '.txt').read())")
    project.write("bin/both.sh", 'cat "$1.txt" | tee "$1.log"')
    project.write(
        "bin/parents.py",
        """
        import sys, pathlib
        print((pathlib.Path(__file__).resolve().parents[1] / "in" / "sub" / f"{sys.argv[1]}.dat").read_text())
        """,
    )
    commands = {
        "up": ["sh", f"{here}/bin/up.sh", "7"],
        "parents": [*python, f"{here}/bin/parents.py", "7"],
        "suffix": [*python, f"{here}/bin/suffix.py", f"{here}/other/a_1"],
        "both": ["sh", f"{here}/bin/both.sh", f"{here}/other/b_1"],
        "untold": ["sh", "-c", 'test -f "$0.hdr" && cat "$0".[x]', f"{here}/other/c_1"],
    }
    steps = {name: {"op": "shell", "run": run} for name, run in commands.items()}
    project.write("other/c_1.hdr", "")
    for value in (1, 22, 333):
        for name in ("data/cfg_7.txt", "in/sub/7.dat", "other/a_1.txt", "other/b_1.txt", "other/c_1.x"):
            project.write(name, str(value))
        assert numbers(project, steps, two_workers) == dict.fromkeys(steps, value)
    for name in ("notes.md", "data/notes.txt", "other/a_10.txt", "other/c_10.x"):
        project.write(name, "unrelated")
    assert not run_workflow({"steps": steps}, out=project.out, client=two_workers).summary.cluster
