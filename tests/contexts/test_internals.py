"""The plugin on a scheduler whose internals are not those that it was written for."""

import pytest
from distributed import Scheduler
from distributed.stealing import WorkStealing

import hpcflow
from hpcflow.contexts import ContextError


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (Scheduler, "_check_unrunnable_task_timeouts"),
        (Scheduler.__base__, "is_rootish"),
        (Scheduler.__base__, "decide_worker_non_rootish"),
        (WorkStealing, "put_key_in_stealable"),
    ],
)
def test_a_scheduler_that_lacks_what_the_plugin_replaces_is_refused_and_left_alone(plain, monkeypatch, owner, name):
    with monkeypatch.context() as patch:
        patch.delattr(owner, name)
        with pytest.raises(ContextError, match=rf"has no \w+\.{name}\. .* distributed 2026\.7\.1 up to 2026\.11"):
            hpcflow.context("any", client=plain)
    assert not any("hpcflow" in name for name in plain.cluster.scheduler.plugins)
    assert plain.submit(abs, -1).result() == 1
