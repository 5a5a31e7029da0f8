"""Standing clusters: ones that outlive a command, so that several runs share them. Each has a name."""

from __future__ import annotations

import json
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from distributed import Client, Security
from filelock import FileLock, Timeout

from hpcflow.cluster.dask_settings import quiet_dask, state_folder
from hpcflow.cluster.scheduler import describe, private_client
from hpcflow.cluster.workers.supervisor import on_sigterm
from hpcflow.errors import HpcflowError, InputError
from hpcflow.formula import suggest

if TYPE_CHECKING:
    from hpcflow.cluster.profile import Profile

STOP_SECONDS = 15


@dataclass(frozen=True)
class ClusterRecord:
    """What a standing cluster leaves in its owner's private folder while it runs."""

    name: str
    address: str
    dashboard: str | None
    host: str
    pid: int
    started: float
    cert: str
    key: str


def start(name: str, profile: Profile) -> ClusterRecord:
    """Start a cluster in a process of its own, and return once it can be used."""
    if _running(name):
        raise InputError(f"The cluster {name!r} is already running. Stop it, or choose another name.")
    log = _path(name, "log")
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__} as module; module.serve()", name],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=os.environ | {"HPCFLOW_STATE": str(log.parent.parent)},
            start_new_session=True,
        )
    assert process.stdin is not None
    with process.stdin as pipe:
        pickle.dump(profile, pipe)
    while (record := _read(name)) is None or record.pid != process.pid:
        if process.poll() is not None:
            refusal = InputError if process.returncode == 2 else HpcflowError
            raise refusal(f"The cluster {name!r} did not start: {log.read_text(errors='replace').strip()[-2000:]}")
        time.sleep(0.02)
    process.returncode = 0  # it is nobody's child to wait for
    return record


def serve() -> None:
    """Be the standing cluster that the command line names, until SIGTERM or until its scheduler is shut down."""
    from hpcflow.cluster.connecting import from_profile

    name, profile = sys.argv[1], pickle.load(sys.stdin.buffer)
    terminated = on_sigterm()
    try:
        with FileLock(_path(name, "lock"), timeout=2), from_profile(profile, wait=False) as client:
            assert client.scheduler is not None
            tls = client.security.get_tls_config_for_role("client")
            where = str(client.scheduler.address), describe(client).dashboard, socket.gethostname(), os.getpid()
            record = ClusterRecord(name, *where, time.time(), tls["cert"], tls["key"])
            _path(name, "new").write_text(json.dumps(asdict(record)))
            _path(name, "new").replace(_path(name, "json"))
            try:
                while client.status == "running" and not terminated.is_set():
                    time.sleep(0.1)
            finally:
                _path(name, "json").unlink(missing_ok=True)
    except (HpcflowError, Timeout) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


def stop(name: str) -> None:
    record = find(name)
    if record.host != socket.gethostname():
        raise InputError(f"The cluster {name!r} runs on {record.host}. Stop it there.")
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError):
            os.kill(record.pid, number)
        with suppress(Timeout), FileLock(_path(name, "lock"), timeout=STOP_SECONDS):
            _path(name, "json").unlink(missing_ok=True)
            return
    raise HpcflowError(f"The cluster {name!r}, process {record.pid}, does not stop.")


def running() -> list[ClusterRecord]:
    names = sorted(path.stem for path in state_folder("clusters").glob("*.json"))
    return [record for name in names if _running(name) and (record := _read(name))]


def find(name: str | None) -> ClusterRecord:
    """The cluster of that name. Without a name: the only one, or else "default"."""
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
            log = _path(record.name, "log")
            raise InputError(f"The cluster {record.name!r} does not answer. See {log}, or stop it.") from None
        yield client


def _path(name: str, suffix: str) -> Path:
    if not re.fullmatch(r"\w[\w-]{0,63}", name):
        raise InputError(f"A cluster's name is up to 64 letters, digits, '_' and '-'; found {name!r:.80}.")
    return state_folder("clusters") / f"{name}.{suffix}"


def _running(name: str) -> bool:
    """Its process holds a lock, which the system frees however the process ends."""
    try:
        with FileLock(_path(name, "lock"), timeout=0):
            # On a shared file system, a lock may hold only on the host that took it.
            if (record := _read(name)) and record.host == socket.gethostname():
                _path(name, "json").unlink()
            return False
    except Timeout:
        return True


def _read(name: str) -> ClusterRecord | None:
    with suppress(FileNotFoundError):
        return ClusterRecord(**json.loads(_path(name, "json").read_text()))
    return None
