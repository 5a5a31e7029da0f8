"""The process that is a standing cluster: starting it, and what it runs."""

from __future__ import annotations

import json
import os
import pickle
import socket
import subprocess
import sys
import time
from dataclasses import asdict

from filelock import FileLock, Timeout

from hpcflow.cluster.connecting import from_profile
from hpcflow.cluster.description import describe
from hpcflow.cluster.profile import Profile
from hpcflow.cluster.standing import ClusterRecord, file_of, is_running, read_record
from hpcflow.cluster.workers.supervisor import on_sigterm
from hpcflow.errors import HpcflowError, InputError


def start(name: str, profile: Profile) -> ClusterRecord:
    """Start a cluster in a process of its own, and return once it can be used."""
    if is_running(name):
        raise InputError(f"The cluster {name!r} is already running. Stop it, or choose another name.")
    log = file_of(name, "log")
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
    while (record := read_record(name)) is None or record.pid != process.pid:
        if process.poll() is not None:
            refusal = InputError if process.returncode == 2 else HpcflowError
            raise refusal(f"The cluster {name!r} did not start: {log.read_text(errors='replace').strip()[-2000:]}")
        time.sleep(0.02)
    process.returncode = 0  # The process is meant to outlive this one, so Popen must not warn that it still runs.
    return record


def serve() -> None:
    """Run the standing cluster that the command line names, until SIGTERM or until its scheduler is shut down."""
    name, profile = sys.argv[1], pickle.load(sys.stdin.buffer)
    terminated = on_sigterm()
    try:
        with FileLock(file_of(name, "lock"), timeout=2), from_profile(profile, wait=False) as client:
            assert client.scheduler is not None
            tls = client.security.get_tls_config_for_role("client")
            where = str(client.scheduler.address), describe(client).dashboard, socket.gethostname(), os.getpid()
            record = ClusterRecord(name, *where, time.time(), tls["cert"], tls["key"])
            file_of(name, "new").write_text(json.dumps(asdict(record)))
            file_of(name, "new").replace(file_of(name, "json"))
            try:
                while client.status == "running" and not terminated.is_set():
                    time.sleep(0.1)
            finally:
                file_of(name, "json").unlink(missing_ok=True)
    except (HpcflowError, Timeout) as error:
        print(error, file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
