"""Scheduling contexts: named, nested, prioritised and resizable sets of a Dask cluster's workers."""

from hpcflow.contexts.annotations import annotate, current_context
from hpcflow.contexts.errors import ContextError, GangAborted, PolicyError, WorkerLost
from hpcflow.contexts.gang import current_member, submit_gang
from hpcflow.contexts.remote import connect, workers_of
from hpcflow.contexts.rules.model import WorkerInfo
from hpcflow.contexts.rules.policies import Policy
from hpcflow.contexts.worker import Member

__all__ = [
    "ContextError",
    "GangAborted",
    "Member",
    "Policy",
    "PolicyError",
    "WorkerInfo",
    "WorkerLost",
    "annotate",
    "connect",
    "current_context",
    "current_member",
    "submit_gang",
    "workers_of",
]
