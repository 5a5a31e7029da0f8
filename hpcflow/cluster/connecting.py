"""Turning the argument of `--cluster` into a client."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from distributed import Client, Security

from hpcflow.cluster.dask_settings import quiet_dask
from hpcflow.cluster.local import local_cluster
from hpcflow.cluster.ranks.rank_process import join_ranks
from hpcflow.contexts import connect
from hpcflow.errors import InputError

if TYPE_CHECKING:
    from hpcflow.cluster.profile import Existing, Profile


def open_cluster(
    cluster: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    threads: int | None = None,
    device: str = "auto",
) -> AbstractContextManager[Client]:
    """A client of the cluster that is named by a standing cluster's name, a profile's path or a scheduler's address.

    None starts a local cluster. Only that and a local profile take `workers`, `threads` and `device`.
    Under a launcher, only rank 0 returns.
    """
    join_ranks()
    if cluster is None:
        return local_cluster(workers, threads, device)
    # Profiles need pydantic and YAML, which a plain run should not wait for.
    from hpcflow.cluster import standing
    from hpcflow.cluster.profile import Batch, Local, resized

    profile = profile_of(os.fspath(cluster))
    chosen = device if isinstance(profile, Local | Batch) and device != "auto" else None
    sized = resized(profile, workers=workers, threads=threads, device=chosen)
    return standing.reach(os.fspath(cluster)) if sized is None else from_profile(sized)


def reach(cluster: str | None) -> AbstractContextManager[Client]:
    """A client of a cluster that is already running. None stands for the only standing one."""
    from hpcflow.cluster import standing

    if cluster is None or (profile := profile_of(cluster)) is None:
        return standing.reach(cluster)
    if profile.kind != "scheduler":
        raise InputError(f"{cluster} describes a new cluster. Start it with `hpcflow cluster start --profile`.")
    return from_profile(profile)


def from_profile(profile: Profile, wait: bool = True) -> AbstractContextManager[Client]:
    """A client of the cluster that a profile describes. Without `wait`, a batch cluster starts no job until needed."""
    from hpcflow.cluster.batch.cluster import batch_cluster
    from hpcflow.cluster.profile import Batch, Local

    if isinstance(profile, Local):
        device = "gpu" if (profile.kind, profile.device) == ("cuda", "auto") else profile.device
        extras = profile.model_dump(include={"dashboard", "cpu_workers", "memory"})
        return local_cluster(profile.workers, profile.threads, device, **extras)
    return batch_cluster(profile, wait) if isinstance(profile, Batch) else _existing(profile)


@contextmanager
def _existing(profile: Existing) -> Iterator[Client]:
    where = profile.address or profile.file
    with quiet_dask():
        try:
            security = (tls := profile.tls) and Security(
                require_encryption=True,
                tls_ca_file=str(tls.ca_file),
                tls_client_cert=str(tls.cert),
                tls_client_key=tls.key and str(tls.key),
            )
            file = profile.file and str(profile.file)
            client = Client(profile.address, scheduler_file=file, security=security, timeout=profile.timeout)
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise InputError(
                f"Cannot reach the scheduler at {where}: {error}. Check that it runs, and the profile's tls settings."
            ) from None
        with client:
            client.sync(connect, client)
            yield client


def profile_of(text: str) -> Profile | None:
    """The profile for an address or a path, or None if the text is a standing cluster's name."""
    from hpcflow.cluster.profile import Existing, read_profile

    if "://" in text or re.fullmatch(r"[^/]+:\d+", text):
        return Existing(kind="scheduler", address=text)
    return read_profile(text) if Path(text).suffix or Path(text).name != text else None
