import hashlib
import os
import time

import numpy as np
import pytest

from hpcflow.store import Entry, FileHashes, Store, StoreError, find_garbage, replacing, write_array


def put(store, key):
    folder = store.new_folder(key)
    entry = Entry(key, 1.5, folder, {0: (write_array(store.data(folder), "0.npy", np.arange(5)),)}, {"step": "a"})
    store.write(entry)
    return entry


def test_any_damage_to_an_entry_is_noticed(tmp_path):
    entry = put(store := Store(tmp_path), "a" * 40)
    assert store.read(entry.key) == entry
    assert list(np.load(store.data(entry.folder) / "0.npy")) == [0, 1, 2, 3, 4]
    content = store.path(entry.key).read_bytes()
    for position in range(0, len(content) - 2, 3):
        for damaged in (
            content[:position],
            content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :],
        ):
            store.path(entry.key).write_bytes(damaged)
            assert store.read(entry.key) is None
    store.path("a" * 39 + "b").write_bytes(content)
    assert store.read("a" * 39 + "b") is None


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (path := tmp_path / "x").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


def test_cleaning_spares_every_runs_results_and_foreign_files(tmp_path):
    store = Store(tmp_path / "store")
    mine, theirs, old = (put(store, letter * 40) for letter in "abc")
    write_array(orphan := store.data(store.new_folder("d" * 40)), "0.npy", np.arange(3))
    foreign = [store.root / "notes.txt", store.path(old.key).with_name("notes.json"), orphan.with_name("mine")]
    for path in foreign:
        path.write_text("keep me")
    with pytest.raises(StoreError, match="run its workflow first"):
        list(find_garbage(store, tmp_path / "one"))
    store.remember_run(tmp_path / "one", {"a": {"": mine.key}})
    store.remember_run(tmp_path / "two", {"a": {"": theirs.key}})
    for everything, left in ((False, [mine, theirs, None]), (True, [None, theirs, None])):
        for garbage in list(find_garbage(store, tmp_path / "one", everything)):
            garbage.remove()
        assert [store.read(entry.key) for entry in (mine, theirs, old)] == left
    assert not orphan.exists() and not store.data(old.folder).exists() and all(path.exists() for path in foreign)


def test_hashes_are_remembered_until_the_file_changes(tmp_path):
    (store := Store(tmp_path)).base.mkdir()
    (path := tmp_path / "x").write_text("a")
    time.sleep(0.06)
    assert FileHashes(store)(path) == hashlib.sha256(b"a").hexdigest()
    (later := FileHashes(store)).deferred = set()
    assert later(path) == hashlib.sha256(b"a").hexdigest() and not later.deferred
    before = path.stat()
    path.write_text("b")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert FileHashes(store)(path) == hashlib.sha256(b"b").hexdigest()
