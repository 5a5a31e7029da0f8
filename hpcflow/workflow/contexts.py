"""A workflow's contexts, checked by the rules that the scheduler will apply."""

from __future__ import annotations

from hpcflow.formula import suggest
from hpcflow.workflow.layout import ContextSettings
from hpcflow.workflow.templates import Broken
from hpcflow.workflow.workflow import Workflow


def check_contexts(workflow: Workflow) -> None:
    known = ["default", *workflow.contexts]
    for name, given in workflow.contexts.items():
        place = ("contexts", name)
        if isinstance(given, Broken) or not (settings := workflow.validate(ContextSettings, given or {}, place)):
            continue
        for key, other in (("parent", settings.parent), ("inheritor", settings.inheritor)):
            if other is not None and other not in known:
                workflow.source.complain((*place, key), f"'{other}' is not under contexts{suggest(other, known)}")
