"""Scheduling contexts: named, nested, prioritised and resizable sets of a Dask cluster's workers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hpcflow.contexts.errors import ClusterLost, ContextError, GangAborted, PolicyError, WorkerLost
from hpcflow.contexts.rules.model import Counters, WorkerInfo
from hpcflow.contexts.rules.policies import Policy
from hpcflow.contexts.status import Status

if TYPE_CHECKING:
    from hpcflow.contexts.annotations import annotate, current_context
    from hpcflow.contexts.gang import current_member, submit_gang
    from hpcflow.contexts.handle import Context, context, contexts
    from hpcflow.contexts.remote import connect, define, workers_of
    from hpcflow.contexts.service import dask_setup
    from hpcflow.contexts.worker import Member

# These need Dask, which checking a workflow's contexts against the rules does not.
_MODULES = {
    "annotations": ("annotate", "current_context"),
    "gang": ("current_member", "submit_gang"),
    "handle": ("Context", "context", "contexts"),
    "remote": ("connect", "define", "workers_of"),
    "service": ("dask_setup",),
    "worker": ("Member",),
}

__all__ = [
    "ClusterLost",
    "Context",
    "ContextError",
    "Counters",
    "GangAborted",
    "Member",
    "Policy",
    "PolicyError",
    "Status",
    "WorkerInfo",
    "WorkerLost",
    "annotate",
    "connect",
    "context",
    "contexts",
    "current_context",
    "current_member",
    "dask_setup",
    "define",
    "submit_gang",
    "workers_of",
]


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
