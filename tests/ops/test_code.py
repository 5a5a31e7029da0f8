import contextvars

import pytest

from hpcflow.errors import InputError
from hpcflow.ops.code_hashing.source_code import read_code
from hpcflow.ops.user_code.run_function import call_function
from hpcflow.ops.user_code.step_task import TASK, StepTask

FILES = {
    "main.py": '''
import helper
from package import inner
SCALE = 2
def f():
    """Text."""
    return SCALE * g() + helper.ONE + inner.deep()  # why
def g(): return 10
def unused(): return 99
def by_name(): return 7
TABLE = {"a": by_name}
''',
    "helper.py": "from dataclasses import dataclass\n@dataclass\nclass A: x: 'int' = 1\nONE = A().x",
    "package/__init__.py": "",
    "package/inner.py": "def deep():\n    from .leaf import N\n    return N",
    "package/leaf.py": "N = 300",
}


def write(folder, old="", new="", extra=""):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text.replace(old, new) + extra * (name == "main.py"))
    return read_code(folder / "main.py", "f")


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ("# why", "# because", False),
        ("Text.", "Other text.", False),
        ("SCALE = 2", "SCALE = (\n2)", False),
        ("99", "98", False),
        ("SCALE = 2", "SCALE = 2.0", True),
        ("return 10", "return 11", True),
        ("return 7", "return 8", True),
        ("'int' = 1", "'int' = 2", True),
        ("N = 300", "N = 400", True),
    ],
)
def test_what_counts_in_the_key(tmp_path, old, new, counts):
    assert (write(tmp_path).digest != write(tmp_path, old, new).digest) == counts


def test_everything_counts_where_functions_are_found_by_name(tmp_path):
    extra = "CHOSEN = globals()['un' + 'used']"
    assert write(tmp_path, extra=extra).digest != write(tmp_path, "99", "98", extra).digest


def test_the_code_that_was_hashed_is_the_code_that_runs(tmp_path):
    before, after = write(tmp_path), write(tmp_path, "N = 300", "N = 400")
    context = contextvars.copy_context()
    context.run(TASK.set, StepTask("run", tmp_path / "store", tmp_path / "store/scratch", None))
    assert [context.run(call_function, code, {}) for code in (before, after, before)] == [321, 421, 321]


def test_a_syntax_error_has_its_place(tmp_path):
    with pytest.raises(InputError, match=r"leaf\.py:1:"):
        write(tmp_path, "N = 300", "N = = 3")
