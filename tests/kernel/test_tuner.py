import time

from hpcflow.kernel import get_device, tune
from hpcflow.kernel.cache import cached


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
