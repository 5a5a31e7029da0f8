"""Gangs, on worker processes."""

import os
import time
from pathlib import Path

import distributed
import pytest
import threadpoolctl

import hpcflow
from hpcflow.cluster import local_cluster
from hpcflow.contexts import ContextError, GangAborted, WorkerLost, current_member, submit_gang, workers_of
from tests.contexts.plain import where


@pytest.fixture(scope="module")
def own():
    with local_cluster(2, device="cpu", dashboard=False) as client:
        yield client


@pytest.fixture
def team(own):
    own.wait_for_workers(2)
    return [worker.address for worker in own.sync(workers_of, own, None)]


def gang(client, function, arguments, workers, **options):
    return submit_gang(client, function, arguments, workers, name="test", context=None, **options)


def meet(folder):
    """Returns only if every member is running at this moment."""
    member = current_member()
    Path(folder, f"{member.epoch}-{member.rank}").touch(exist_ok=False)
    while len(list(Path(folder).glob(f"{member.epoch}-*"))) < len(member.workers):
        if member.aborted.wait(0.001):
            raise GangAborted("saw the abort")
    return member.rank, where()


def play(role, folder):
    member = current_member()
    member.on_release(Path(folder, f"released{member.rank}").touch)
    meet(folder)
    if role == "raises":
        raise KeyError("mine")
    if role == "dies":
        os._exit(1)
    if role == "listens" and member.aborted.wait(30):
        raise GangAborted("saw the abort")
    while role == "is deaf" and not Path(folder, "enough").exists():
        time.sleep(0.01)


def released(folder):
    return len(list(folder.glob("released*")))


def test_interleaved_gangs_all_meet(own, team, tmp_path):
    orders = [team, team[::-1], team[:1], team[1:]] * 5
    gangs = []
    for k, workers in enumerate(orders):
        folders = [own.submit(str, tmp_path, pure=False) for _ in workers]  # so that members get ready at odd times
        gangs.append(gang(own, meet, [(folder,) for folder in folders], workers))
        distributed.fire_and_forget(own.submit(time.sleep, 0.001 * k))
    assert own.gather(gangs) == [list(enumerate(workers)) for workers in orders]


def test_a_members_task_names_only_its_own_worker(own, team):
    team.reverse()
    futures = submit_gang(own, lambda: current_member().workers, [()] * 2, team, name="named", context=None)
    assert [list(workers) for workers in own.gather(futures)] == [team, team]
    for future, address in zip(futures, team, strict=True):
        sent = own.run_on_scheduler(lambda key, dask_scheduler: dask_scheduler.tasks[key].annotations, future.key)
        assert [worker for worker in team if worker in str(sent)] == [address]


def test_no_member_starts_until_all_can(own, team, tmp_path):
    with hpcflow.context("held", paused=True, client=own) as held:
        late = own.submit(lambda: 1 / 0)
    members = gang(own, lambda _: (tmp_path / "started").touch(), [({"in": [late]},), (None,)], team)
    assert own.submit(abs, -1, workers=team[1:]).result() == 1
    held.resume()
    assert [type(member.exception()) for member in members] == [ZeroDivisionError, GangAborted]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("other", ["listens", "is deaf"])
def test_when_one_raises_all_end(own, team, tmp_path, other, eventually):
    members = gang(own, play, [("raises", tmp_path), (other, tmp_path)], team)
    assert [type(member.exception()) for member in members] == [KeyError, GangAborted]
    if other == "is deaf":
        assert not (tmp_path / "released1").exists(), "its state is not freed while it runs"
    (tmp_path / "enough").touch()
    eventually(lambda: released(tmp_path) == 2)


def test_when_one_dies_all_end_and_none_runs_again(own, team, tmp_path, eventually):
    earlier = gang(own, meet, [(tmp_path,)] * 2, team)
    distributed.wait(earlier)
    members = gang(own, play, [("dies", tmp_path), ("listens", tmp_path)], team)
    assert all(isinstance(member.exception(), WorkerLost) for member in members)
    with pytest.raises(WorkerLost, match="never runs twice"):
        own.submit(len, earlier[0]).result()
    with pytest.raises(WorkerLost, match="has left the cluster"):
        own.gather(gang(own, abs, [(1,), (2,)], team))
    eventually(lambda: (tmp_path / "released1").exists())


def test_cancelling_aborts_the_members(own, team, tmp_path, eventually):
    members = gang(own, play, [("listens", tmp_path)] * 2, team)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    own.cancel(members[:1])
    assert isinstance(members[1].exception(), GangAborted)
    eventually(lambda: released(tmp_path) == 2)


def test_state_vetoes_scaling_down_until_its_client_goes(own, team, tmp_path, eventually):
    def closable():
        return set(own.sync(own.scheduler.workers_to_close, n=2))

    with distributed.Client(own.scheduler.address, security=own.security, set_as_default=False) as other:
        members = gang(other, play, [("returns", tmp_path)], team[:1], holds_state=True)
        other.gather(members)
        assert closable() == set(team[1:]) and not released(tmp_path)
    eventually(lambda: released(tmp_path) == 1 and closable() == set(team))


def test_a_gang_runs_on_a_worker_that_its_context_has_lost(own, team, tmp_path):
    with hpcflow.context("shrunk", workers=1, client=own):
        members = submit_gang(own, meet, [(tmp_path,)] * 2, team, name="last", context="shrunk")
    assert own.gather(members) == list(enumerate(team))


def test_users_gangs_and_their_limit(own, team, tmp_path):
    with hpcflow.context("mine", client=own) as context:
        assert {address for _, address in own.gather(context.gang(meet, tmp_path, size=2))} == set(team)
        with pytest.raises(ContextError, match="needs 3 CPU workers, but the cluster cannot grow beyond 2"):
            context.gang(meet, tmp_path, size=3)
    with pytest.raises(ContextError, match="outside a gang"):
        own.submit(current_member).result()


def reach(seconds=0):
    import numpy  # noqa: F401

    start = time.time()
    time.sleep(seconds)
    threads = {library["num_threads"] for library in threadpoolctl.threadpool_info()}
    return threads, os.environ["HPCFLOW_THREADS"], os.sched_getaffinity(0), start, time.time()


def test_a_parallel_task_has_every_core_while_the_other_workers_sleep(own, team):
    before = [own.submit(reach, workers=[address], pure=False).result()[:3] for address in team]
    with hpcflow.context("blas", workers=2, client=own) as context:
        parallel = context.parallel(reach, 0.3)
        others = own.map(reach, [0.01] * 10, pure=False)
    threads, variable, cores, start, stop = parallel.result()
    assert (threads, variable, cores) == ({2}, "2", before[0][2] | before[1][2])
    assert all(end <= start or begin >= stop for *_, begin, end in own.gather(others))
    assert [own.submit(reach, workers=[address], pure=False).result()[:3] for address in team] == before


def test_retiring_a_worker_aborts_its_gang(own, team, tmp_path, eventually):
    members = gang(own, play, [("listens", tmp_path)] * 2, team)
    eventually(lambda: len(list(tmp_path.iterdir())) == 2)
    own.retire_workers(team[:1])
    assert all("retired" in str(member.exception()) for member in members)
