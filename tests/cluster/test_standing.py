"""`hpcflow cluster` and `hpcflow ctx`."""

import json
import os
import signal
import stat
from contextlib import suppress

import pytest
from hpcflow_cli.main import app
from typer.testing import CliRunner

from hpcflow.cluster import open_cluster, standing
from hpcflow.contexts import annotate
from hpcflow.errors import HpcflowError, InputError


def command(text):
    return CliRunner().invoke(app, text.split(), catch_exceptions=False).stdout


@pytest.fixture
def started(state, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "random.py").write_text("raise SystemExit('this shadows nothing')")
    facts = json.loads(command("cluster start night --workers 2 --device cpu --json"))
    yield facts
    with suppress(InputError):
        standing.stop("night")


def test_a_standing_cluster_and_its_contexts(started, state, hpcflow_command, tmp_path):
    assert (started["workers"], started["device"]) == (2, "cpu") and "key" not in started
    assert stat.S_IMODE((state / "clusters").stat().st_mode) == 0o700
    assert started["dashboard"] in command("cluster list")

    command("ctx create bulk --workers 1: --weight 3")
    command("ctx create part --parent bulk")
    command("ctx set bulk --priority -2")
    command("ctx pause bulk")
    with open_cluster("night") as client:
        assert client.submit(os.getcwd).result() == str(tmp_path)  # and not among the keys, which get tidied away
        with annotate("part"):
            futures = client.map(abs, range(5))
        client.sync(client.scheduler.identity)
        assert len(json.loads(command("ctx resize bulk 2 --json"))["holds"]) == 2
        _, bulk, part = json.loads(command("ctx list --json"))
        assert (bulk["priority"], bulk["weight"], part["state"], part["counters"]["ready_tasks"]) == (
            -2,
            3,
            "paused",
            5,
        )
        with pytest.raises(HpcflowError, match="still has tasks"):
            command("ctx wait bulk --timeout 0.1")
        command("ctx resume bulk")
        assert json.loads(command("ctx wait part --json"))["counters"]["finished_tasks"] == len(futures)
    for text, message in [
        ("ctx create bulk", "already a context"),
        ("ctx resize bulk 3", "cannot grow beyond 2"),
        ("ctx resize bulk two", "such as 2 or 1:4"),
        ("ctx set bulk --parent part", "cycle"),
        ("ctx pause blk", "did you mean 'bulk'"),
        ("ctx list --cluster nihgt", "did you mean 'night'"),
        ("cluster start night", "already running"),
        ("cluster start ../up", "letters, digits"),
    ]:
        with pytest.raises(InputError, match=message):
            command(text)

    (tmp_path / "flow.yaml").write_text(
        "hpcflow: 1\nsteps:\n  said: {op: shell, run: [echo, hello]}\noutputs: {said.json: $said.stdout}\n"
    )
    (tmp_path / "random.py").unlink()
    hpcflow_command("run", tmp_path / "flow.yaml", "--cluster", "night", "--out", tmp_path / "out")
    assert json.loads((tmp_path / "out/said.json").read_text()).strip() == "hello"

    command("ctx delete bulk")
    assert [line.split()[0] for line in command("ctx list").splitlines()] == ["name", "default", "part"]
    command("cluster stop")
    assert json.loads(command("cluster list --json")) == []


def test_a_killed_cluster_is_forgotten_with_its_key(started, state, eventually):
    os.kill(started["pid"], signal.SIGKILL)
    eventually(lambda: not standing.running())
    assert not list(state.rglob("*.json"))
    with pytest.raises(InputError, match="No cluster 'night' is running"), open_cluster("night"):
        pass
