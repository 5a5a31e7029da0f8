"""Finding, reaching and stopping standing clusters, which have a name and outlive a command."""

from __future__ import annotations

import json
import os
import re
import signal
import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import Client, Security
from filelock import FileLock, Timeout

from hpcflow.cluster.dask_settings import quiet_dask
from hpcflow.cluster.scheduler import private_client
from hpcflow.cluster.state_folder import state_folder
from hpcflow.errors import HpcflowError, InputError
from hpcflow.formula import suggest

STOP_SECONDS = 15


@dataclass(frozen=True)
class ClusterRecord:
    """How to reach a standing cluster. It is a JSON file in the owner's private folder, while the cluster runs."""

    name: str
    address: str
    dashboard: str | None
    host: str
    pid: int
    started: float
    cert: str
    key: str


def stop(name: str) -> None:
    record = find(name)
    if record.host != socket.gethostname():
        raise InputError(f"The cluster {name!r} runs on {record.host}. Stop it there.")
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(record.pid, number)
        with suppress(Timeout), FileLock(file_of(name, "lock"), timeout=STOP_SECONDS):
            file_of(name, "json").unlink(missing_ok=True)
            return
    raise HpcflowError(f"The cluster {name!r}, process {record.pid}, does not stop.")


def running() -> list[ClusterRecord]:
    names = sorted(path.stem for path in state_folder("clusters").glob("*.json"))
    return [record for name in names if is_running(name) and (record := read_record(name))]


def find(name: str | None) -> ClusterRecord:
    """The running cluster of that name. Without a name it is the only one, or else the one named "default"."""
    records = {record.name: record for record in running()}
    wanted = name or (next(iter(records)) if len(records) == 1 else "default")
    if wanted in records:
        return records[wanted]
    if not records:
        raise InputError(f"No cluster{f' {name!r}' * bool(name)} is running. Start one with `hpcflow cluster start`.")
    raise InputError(f"No cluster {wanted!r} is running{suggest(wanted, records)}")


@contextmanager
def reach(name: str | None) -> Iterator[Client]:
    record = find(name)
    if record.host != socket.gethostname() and "//127.0.0.1:" in record.address:
        raise InputError(f"The cluster {record.name!r} listens only on {record.host}. Use it from there.")
    security = Security(True, tls_ca_file=record.cert, tls_client_cert=record.cert, tls_client_key=record.key)
    with quiet_dask(), ExitStack() as stack:
        try:
            client = stack.enter_context(private_client(record.address, security))
        except OSError:
            log = file_of(record.name, "log")
            raise InputError(f"The cluster {record.name!r} does not answer. See {log}, or stop it.") from None
        yield client


def file_of(name: str, suffix: str) -> Path:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InputError(f"A cluster's name is up to 64 letters, digits, '_' and '-'; found {name!r:.80}.")
    return state_folder("clusters") / f"{name}.{suffix}"


def is_running(name: str) -> bool:
    """Whether the cluster's process holds its lock, which the system frees however the process ends."""
    try:
        with FileLock(file_of(name, "lock"), timeout=0):
            # On a shared file system, a lock may hold only on the host that took it.
            if (record := read_record(name)) and record.host == socket.gethostname():
                file_of(name, "json").unlink()
            return False
    except Timeout:
        return True


def read_record(name: str) -> ClusterRecord | None:
    with suppress(FileNotFoundError):
        return ClusterRecord(**json.loads(file_of(name, "json").read_text()))
    return None
