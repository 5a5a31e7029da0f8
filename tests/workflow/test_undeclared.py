"""Files that a step uses, and that no `{file: path}` declares."""

import shutil
import sqlite3
import sys

import h5py

from hpcflow.workflow import run_workflow

CODE = """
    import functools, os, subprocess, threading
    from pathlib import Path
    def unnamed(folder, suffix): return Path(folder, "".join(reversed("eulav"))).with_suffix(suffix)
    def plain(folder): return open(unnamed(folder, ".txt")).read()
    def threaded(folder):
        found = []
        (thread := threading.Thread(target=lambda: found.append(plain(folder)))).start()
        return thread.join() or found[0]
    def program(folder): return subprocess.check_output(["cat", unnamed(folder, ".txt")], text=True)
    def listed(folder): return str(len(os.listdir(folder)) - 1)
    def hdf5(folder):
        import h5py
        with h5py.File(unnamed(folder, ".h5")) as file: return str(file["x"][()])
    @functools.cache
    def cached(path): return path.read_text()
    """


def test_an_edit_to_any_of_them_computes_again(project, tmp_path_factory, two_workers):
    far = tmp_path_factory.mktemp("far away")
    project.write("g.py", CODE)
    project.write(
        "db.py",
        """
        import pathlib, sqlite3
        def compiled(n):
            file = pathlib.Path(__file__).parent / "tables" / f"t.{n}.db"
            return sqlite3.connect(file).execute("pragma user_version").fetchone()[0]
        """,
    )
    project.write("top.py", "N = open(__file__[:-6] + 'bes' + 'ide.txt').read()\ndef f(k): return N")
    project.write("outer.sh", 'sh "$(dirname "$0")/inner.sh"')
    project.write("inner.sh", "HERE=$(dirname $0); cat $HERE/beside.txt")
    project.write("deck.in", f'"{far}/value.txt"')
    project.write("prog.py", "import os; print(open(os.path.join(os.path.dirname(__file__), 'beside.txt')).read())")
    functions = ["plain", "threaded", "program", "listed", "hdf5"]
    steps = {
        name: {"op": "python", "call": f"{project.folder}/g.py:{name}", "with": {"folder": str(far)}}
        for name in functions
    }
    steps["compiled"] = {"op": "python", "call": f"{project.folder}/db.py:compiled", "with": {"n": 1}}
    beside = {"file": f"{project.folder}/beside.txt"}
    steps["cached"] = {"op": "python", "call": f"{project.folder}/g.py:cached", "with": {"path": beside}}
    steps |= {f"top{k}": {"op": "python", "call": f"{project.folder}/top.py:f", "with": {"k": k}} for k in range(3)}
    commands = {
        "inline": ["sh", "-c", f"cd {project.folder} && cat beside.txt"],
        "option": ["dd", f"if={project.folder}/beside.txt"],
        "script": ["sh", f"{project.folder}/outer.sh"],
        "deck": ["xargs", "-a", f"{project.folder}/deck.in", "cat"],
        "folder": ["find", str(far), "-name", "v*t", "-exec", "cat", "{}", ";"],
        "own": [sys.executable, "-S", f"{project.folder}/prog.py"],
    }
    steps |= {name: {"op": "shell", "run": run} for name, run in commands.items()}
    results = {name: f"{name}.stdout" if name in commands else name for name in steps}
    steps["after"] = {"op": "python", "call": f"{project.folder}/f.py:same", "with": {"x": "$hdf5"}}
    options = {"out": project.out, "client": two_workers}
    (project.folder / "tables").mkdir()
    for value in (1, 2):
        for path in (far / "value.txt", project.folder / "beside.txt", *[far / "more"] * (value - 1)):
            path.write_text(str(value))
        with h5py.File(far / "value.h5", "w") as file:
            file["x"] = value
        sqlite3.connect(project.folder / "tables/t.1.db").execute(f"pragma user_version = {value}").connection.close()
        run = run_workflow({"steps": steps}, **options)
        assert {name: int(run.value(results.get(name, name))) for name in steps} == dict.fromkeys(steps, value)
        assert not run_workflow({"steps": steps}, **options).summary.cluster


def test_what_a_step_writes_does_not_count_and_a_copy_reads_its_own(project, tmp_path_factory, two_workers):
    project.write("log.txt", "")
    project.write("data.txt", "1")
    project.write(
        "g.py",
        """
        from pathlib import Path
        def f():
            with open(Path(__file__).with_name("log.txt"), "a") as log: log.write("x")
            return Path(__file__).with_name("data.txt").read_text()
        """,
    )
    scratch = tmp_path_factory.mktemp("scratch")
    log = (
        f"{{op: shell, run: [sh, -c, 'echo >> {project.folder}/log.txt; rm $(mktemp -p $1)', sh, {scratch}]}}".replace(
            "$", "$$"
        )
    )
    assert project.ran(f"steps: {{a: {{op: python, call: g.py:f}}, b: {log}}}") == {"a": 1, "b": 1}
    project.write("log.txt", "")
    (scratch / "other").touch()
    assert project.ran() == {}
    copy = shutil.copytree(project.folder, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    (copy / "data.txt").write_text("2")
    assert run_workflow(copy / "flow.yaml", out=copy / "out", client=two_workers).value("a") == "2"
    project.write("data.txt", "3")
    assert project.plan()["a"].reasons == {f"{project.folder}/data.txt changed": 1}


def test_a_library_that_is_being_worked_on_counts(project, tmp_path_factory):
    (library := tmp_path_factory.mktemp("library") / "in_the_works.py").write_text("N = 1")
    project.write(
        "g.py", f"import sys\nsys.path.append('{library.parent}')\nfrom in_the_works import N\ndef f(): return N"
    )
    assert project.run("steps: {a: {op: python, call: g.py:f}}").value("a") == 1 and project.ran() == {}
    library.write_text("N = 22")
    assert project.plan()["a"].to_run == 1
    assert project.run("steps: {a: {op: python, call: g.py:f, timeout: 60}}").value("a") == 22
