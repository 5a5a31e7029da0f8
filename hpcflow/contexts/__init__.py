"""Scheduling contexts: named, nested, prioritised and resizable sets of a Dask cluster's workers."""

from hpcflow.contexts.annotations import annotate, current_context
from hpcflow.contexts.errors import ContextError, GangAborted, PolicyError, WorkerLost
from hpcflow.contexts.gang import current_member, submit_gang
from hpcflow.contexts.handle import Context, context, contexts
from hpcflow.contexts.remote import connect, define, workers_of
from hpcflow.contexts.rules.model import Counters, WorkerInfo
from hpcflow.contexts.rules.policies import Policy
from hpcflow.contexts.service import install as dask_setup
from hpcflow.contexts.status import Status
from hpcflow.contexts.worker import Member

__all__ = [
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
