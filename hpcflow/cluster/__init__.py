"""Starting and reaching clusters."""

from dataclasses import dataclass

from hpcflow.cluster.local import local_cluster


def open_cluster(cluster=None, workers=None, threads=None, device="auto"):
    return local_cluster(workers, threads, device)


@dataclass(frozen=True)
class Description:
    device: str
    workers: int
    dashboard: str | None

    def __str__(self):
        return f"{self.workers} {self.device.upper()} workers"


def describe(client):
    return Description("cpu", len(client.nthreads()), None)


__all__ = ["describe", "local_cluster", "open_cluster"]
