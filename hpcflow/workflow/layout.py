"""The keys of a workflow file, apart from its ops' arguments."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from hpcflow.ops import Arguments, Integer, Natural, Positive

FORMAT = 1


def _or_empty(value: Any) -> Any:
    return {} if value is None else value


Section = Annotated[dict[str, Any], BeforeValidator(_or_empty), Field(default_factory=dict)]


class Sections(Arguments):
    hpcflow: Literal[1]
    """The version of the format."""
    params: Section
    """Named values, which `--set` can replace."""
    sweep: Section
    """Axes: each a list, `{range: [start, stop, step]}` or `{glob: pattern, exclude: [...]}`."""
    contexts: Section
    """Named sets of workers, for steps to run in."""
    steps: dict[str, Any] = Field(min_length=1)
    """What to compute: for each name an `op` and its arguments."""
    outputs: Section
    """Files to write under `--out`: for each name a value."""


class Settings(Arguments):
    """What any step may say beside its op's arguments."""

    op: str
    """What the step does."""
    context: str | None = None
    """The context to run in."""
    over: str | list[str] = Field(default_factory=list)
    """The axes to gather, as the first dimensions of each argument that varies along them."""
    allow_missing: Natural = 0
    """How many failed points may drop out of what `over` gathers."""
    keep: StrictBool | None = None
    """Whether to store the result's fields. By default those that are bulky and can be made again are not."""
    retries: Natural = 0
    """How many more times to try after a failure."""
    timeout: Positive | None = None
    """The seconds after which a try is stopped."""


class Bounds(Arguments):
    min: Natural = 0
    max: Natural | None = None


class ContextSettings(Arguments):
    priority: Integer = 0
    weight: Positive = 1
    workers: Bounds = Bounds.model_construct()
    gpus: Bounds = Bounds.model_construct()
    parent: str | None = None
    inheritor: str | None = None
    policy: str = "fifo"
