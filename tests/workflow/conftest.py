import textwrap

import pytest

from hpcflow.ops import registry
from hpcflow.workflow import RunFailed, WorkflowError, check_workflow, plan_workflow, run_workflow
from tests.workflow import toy

FUNCTIONS = """
import os, time
from pathlib import Path
import numpy as np

def same(x): return x
def kind(x): return type(x).__name__
def add(a, b): return a + b
def total(values): return sum(values)
def shape(x): return list(np.shape(x))
def ramp(n, scale=1): return scale * np.arange(n)
def text_of(path): return path.read_text()
def inverse(x): return 1 / x
def nap(seconds): time.sleep(seconds)
def crash(): os._exit(3)
def third_time(folder):
    Path(folder, f"try{len(os.listdir(folder))}").touch()
    assert len(os.listdir(folder)) > 2, "not yet"
    return len(os.listdir(folder))
"""


class Project:
    """A folder with a workflow and the functions in f.py. Methods take the workflow's text, or reuse the last."""

    def __init__(self, folder, request):
        self.folder, self.file, self.out, self._request = folder, folder / "flow.yaml", folder / "out", request
        self.write("f.py", FUNCTIONS)

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))

    def _file(self, text):
        if text is not None:
            self.write("flow.yaml", "hpcflow: 1\n" + textwrap.dedent(text).lstrip("\n"))
        return self.file

    def run(self, text=None, values=None, **options):
        client = self._request.getfixturevalue("two_workers")
        return run_workflow(self._file(text), values, **{"out": self.out, "client": client} | options)

    def ran(self, text=None, values=None, **options):
        steps = self.run(text, values, **options).summary.steps
        return {name: step.ran for name, step in steps.items() if step.ran}

    def fail(self, text=None, values=None, **options):
        with pytest.raises(RunFailed) as caught:
            self.run(text, values, **options)
        return caught.value.run

    def plan(self, text=None, values=None):
        return {step.name: step for step in plan_workflow(self._file(text), values, out=self.out).steps()}

    def problems(self, text=None, values=None):
        with pytest.raises(WorkflowError) as caught:
            check_workflow(self._file(text), values)
        return caught.value.problems


@pytest.fixture
def project(tmp_path, request, monkeypatch):
    toy.install(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    caches = (registry.outside_families, registry._family)
    for cache in caches:
        cache.cache_clear()
    yield Project(tmp_path, request)
    for cache in caches:
        cache.cache_clear()
