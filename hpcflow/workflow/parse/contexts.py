"""A workflow's contexts, checked by the rules that the scheduler will apply."""

from __future__ import annotations

from typing import Any

from hpcflow.contexts.errors import ContextError
from hpcflow.contexts.rules.feasibility import check
from hpcflow.contexts.rules.policies.scheduling import make_policy
from hpcflow.contexts.rules.state.scheduler_state import SchedulerState
from hpcflow.contexts.rules.state.settings import ContextSpec, named
from hpcflow.formula import suggest
from hpcflow.workflow.parse.sections import ContextSettings
from hpcflow.workflow.parse.structure import Workflow
from hpcflow.workflow.parse.templates import Broken


def check_contexts(workflow: Workflow) -> None:
    source, state = workflow.source, SchedulerState()
    specs = {name: _spec(workflow, name, given) for name, given in workflow.contexts.items()}
    try:
        check(state, {state.default.name: state.default.spec, **specs}, specs)
    except ContextError as error:
        message = str(error)
        first_named = min(specs, key=lambda name: (message + repr(name)).index(repr(name)))
        source.complain(("contexts", first_named), message, at_key=True)


def _spec(workflow: Workflow, name: str, given: Any) -> ContextSpec:
    """A context's specification. A setting that is wrong is reported and left out, so that the rest can be checked."""
    spec, place, known = ContextSpec(name), ("contexts", name), ["default", *workflow.contexts]
    if isinstance(given, Broken) or not workflow.validate(ContextSettings, {} if given is None else given, place):
        return spec
    for key, value in (given or {}).items():
        try:
            if key in ("parent", "inheritor") and value not in known:
                raise ContextError(f"'{value}' is not under contexts{suggest(value, known)}")
            if key == "policy" and ":" not in value:  # Anything else is users' code, which only the scheduler loads.
                make_policy(value)
            named(name)
            spec = spec.updated({key: value})
        except ContextError as error:
            workflow.source.complain((*place, key), str(error))
    return spec
