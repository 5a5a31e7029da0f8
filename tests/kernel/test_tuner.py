import time

from hpcflow.kernel import get_device, tune
from hpcflow.kernel.cache import cached
from hpcflow.kernel.tuner import winner


def test_the_default_stays_unless_it_is_clearly_beaten():
    assert winner("a", {"a": [1.0], "b": [0.99]}) == "a"
    assert winner("a", {"a": [1.0], "b": [0.9], "c": [0.8]}) == "c"
    assert winner("a", {"a": [1.0, 1.0, 1.0], "one lucky run": [0.5, 1.1, 1.1]}) == "a"


def test_the_fastest_is_found_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFLOW_CACHE", str(tmp_path))
    assert tune(get_device(), "sleep", [0.1, 0.0, 0.15], time.sleep) == 0
    assert tune(get_device(), "sleep", [0.1, 0.0, 0.15], lambda _: 1 / 0) == 0


def test_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("HPCFLOW_CACHE", str(tmp_path))
    assert [cached("s", "key", lambda data=data: data) for data in (b"first", b"second")] == [b"first"] * 2
    (entry,) = (tmp_path / "s").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cached("s", "key", lambda: b"third") == b"third"
    monkeypatch.setenv("HPCFLOW_CACHE", str(entry))
    assert cached("s", "key", lambda: b"fourth") == b"fourth"
