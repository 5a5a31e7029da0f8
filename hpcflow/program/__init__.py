"""Distributed algorithms, written once as programs and lowered to task graphs or to gangs."""

from hpcflow.program.exchanges import Exchange, Finish, Message, Part, Pattern, Start, quietly
from hpcflow.program.field_jobs import allocate, as_field, create_field, gather, redistribute
from hpcflow.program.jobs import job, run
from hpcflow.program.memory import footprint
from hpcflow.program.phases import (
    AllReduce,
    Block,
    Create,
    If,
    Outcome,
    Phase,
    Program,
    Rename,
    Repeat,
    Run,
    Shape,
    create,
    read,
    uninitialised,
    update,
    zeros,
)
from hpcflow.program.prepared import Prepared
from hpcflow.program.requests import Checkpoint, Fetch, Job, Locate, Resources, Restore, Survey
from hpcflow.program.scopes import scope

__all__ = [
    "AllReduce",
    "Block",
    "Checkpoint",
    "Create",
    "Exchange",
    "Fetch",
    "Finish",
    "If",
    "Job",
    "Locate",
    "Message",
    "Outcome",
    "Part",
    "Pattern",
    "Phase",
    "Prepared",
    "Program",
    "Rename",
    "Repeat",
    "Resources",
    "Restore",
    "Run",
    "Shape",
    "Start",
    "Survey",
    "allocate",
    "as_field",
    "create",
    "create_field",
    "footprint",
    "gather",
    "job",
    "quietly",
    "read",
    "redistribute",
    "run",
    "scope",
    "uninitialised",
    "update",
    "zeros",
]
