"""What a running cluster consists of, as commands report it."""

from __future__ import annotations

from dataclasses import dataclass

from distributed import Client

from hpcflow.cluster.scheduler import link_and_note
from hpcflow.contexts import contexts
from hpcflow.errors import InputError


@dataclass(frozen=True)
class Description:
    """A cluster's workers by kind, and the address of its dashboard. `device` is "gpu" if any worker is a GPU."""

    cpus: int
    gpus: int
    dashboard: str | None
    note: str = ""

    @property
    def workers(self) -> int:
        return self.cpus + self.gpus

    @property
    def device(self) -> str:
        return "gpu" if self.gpus else "cpu"

    def require(self, device: str) -> None:
        """Refuse a kind of worker that is not there. A cluster with no workers at all may yet get that kind."""
        if self.workers and not {"cpu": self.cpus, "gpu": self.gpus}.get(device, self.workers):
            raise InputError(
                f"The device is {device}, but the cluster has no {device.upper()} worker: it has {self}. "
                "Leave out --device, or choose another cluster."
            )

    def __str__(self) -> str:
        counts = " and ".join(f"{count} {kind}" for count, kind in ((self.gpus, "GPU"), (self.cpus, "CPU")) if count)
        return f"{counts or 'no'} worker{'s' * (self.workers != 1)}{f' ({self.note})' * bool(self.note)}"


def describe(client: Client) -> Description:
    """A cluster's workers by kind, and the address of its dashboard."""
    devices = [worker.device for worker in contexts(client)[0].workers]
    link, note = client.run_on_scheduler(link_and_note) or (client.dashboard_link, "")
    return Description(devices.count("cpu"), devices.count("gpu"), link, note)
