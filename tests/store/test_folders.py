import os

import pytest

from hpcflow.errors import InputError
from hpcflow.store import CorruptError, adopt_folder, verify_folder


@pytest.fixture
def source(tmp_path):
    (tmp_path / "made/empty").mkdir(parents=True)
    (tmp_path / "made/a").write_text("one")
    return tmp_path / "made"


def test_links_become_copies(tmp_path, source):
    (source / "b").symlink_to("a")
    kept = verify_folder(tmp_path / "entry", "0/made", adopt_folder(tmp_path / "entry", "0/made", source, move=True))
    assert [(kept / name).read_text() for name in "ab"] == ["one"] * 2 and (kept / "empty").is_dir()


@pytest.mark.parametrize("name", ["a", "empty/new"])
def test_a_changed_or_added_file_is_found(tmp_path, source, name):
    checks = adopt_folder(tmp_path / "entry", "made", source, move=False)
    (tmp_path / "entry/made/a").chmod(0o644)
    (tmp_path / "entry/made" / name).write_text("two")
    with pytest.raises(CorruptError):
        verify_folder(tmp_path / "entry", "made", checks)


@pytest.mark.parametrize("make", [lambda path: path.symlink_to(".."), lambda path: path.symlink_to("gone"), os.mkfifo])
def test_what_cannot_be_copied_is_named(tmp_path, source, make):
    make(source / "odd")
    with pytest.raises(InputError, match="'odd' is a"):
        adopt_folder(tmp_path / "entry", "made", source, move=True)
