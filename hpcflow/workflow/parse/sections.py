"""The keys of a workflow file, apart from its ops' arguments."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictBool

from hpcflow.ops import Arguments, Natural, Positive, Real


def _or_empty(value: Any) -> Any:
    return {} if value is None else value


Section = Annotated[dict[str, Any], BeforeValidator(_or_empty), Field(default_factory=dict)]


class Sections(Arguments):
    """The keys at the top of the file."""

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


class StepSettings(Arguments):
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

    @property
    def gathered(self) -> list[str]:
        """`over` as a list."""
        return [self.over] if isinstance(self.over, str) else self.over


class Bounds(Arguments):
    min: Natural = 0
    max: Natural | None = None


class ContextSettings(Arguments):
    """The names and types of a context's settings. The scheduler's rules check the values, and supply the defaults."""

    priority: Real | None = None
    """The highest goes first."""
    weight: Positive | None = None
    """Its share among contexts of equal priority."""
    workers: Natural | Bounds | None = None
    """How many CPU workers it holds."""
    gpus: Natural | Bounds | None = None
    """How many GPUs it holds."""
    multiprocessors: Natural | None = None
    """How much of each GPU it may use."""
    parent: str | None = None
    """The context whose workers it draws on."""
    inheritor: str | None = None
    """The context that gets its workers when it closes."""
    policy: str = "dask"
    """Which task runs where: `dask`, `fifo`, `earliest_finish` or `module:Class`."""
    hypervisor: str | None = None
    """When its children are resized: `idle`, `finish` or `application`."""
    task_priorities: tuple[Real, Real] | None = None
    """The lowest and the highest priority that its tasks may have."""
