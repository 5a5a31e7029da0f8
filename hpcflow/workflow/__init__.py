"""Workflows: check one, plan it, run it and report on it, from a file or from a mapping."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcflow.workflow.plan import Plan, check_workflow, plan_workflow
    from hpcflow.workflow.report import write_report
    from hpcflow.workflow.run import Run, RunFailed, run_workflow
    from hpcflow.workflow.summary import Summary, read_summary
    from hpcflow.workflow.workflow import WorkflowError

# Loaded on first use: a worker needs few of these, and `status` none of the planner.
_HOMES = {
    **dict.fromkeys(("Plan", "check_workflow", "plan_workflow"), "plan"),
    **dict.fromkeys(("Run", "RunFailed", "run_workflow"), "run"),
    **dict.fromkeys(("Summary", "read_summary"), "summary"),
    "WorkflowError": "workflow",
    "write_report": "report",
}

__all__ = [
    "Plan",
    "Run",
    "RunFailed",
    "Summary",
    "WorkflowError",
    "check_workflow",
    "plan_workflow",
    "read_summary",
    "run_workflow",
    "write_report",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
