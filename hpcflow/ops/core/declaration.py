'''An op's declaration: its typed arguments, and pure functions of them.

    class Smear(Op, name="qcd.smear", runs="hpcflow.qcd:smear", gives="propagator", bulky=True):
        """Smear a propagator at the sink. This text is the op's documentation."""

        gauge: Annotated[Sketch, Takes("gauge")]
        quark: Annotated[Sketch, Takes("propagator")]
        width: Positive
        """The text under an argument is its documentation."""
        blocks: Unkeyed[list[Count] | None] = None

        def mistakes(self):
            if self.width > 8:
                yield Mistake("a width above 8 ...", at=("width",))

        def sketch(self):
            return self.quark

The engine builds one instance for each point of the sweep while it plans, and again with the real values just
before the step runs. The first is skipped if an argument that is not marked by `Takes` depends on another
step's result. sketch.py says what a result may hold.
'''

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import PrivateAttr, ValidationInfo, model_validator

from hpcflow.errors import Mistake
from hpcflow.ops.code_hashing.packages import op_digest
from hpcflow.ops.core.arguments import NOT_IN_KEY, NOT_IN_KEY_AT_DEFAULT, ValidationContext
from hpcflow.ops.core.plots import Plot
from hpcflow.ops.core.sketch import Sketch
from hpcflow.validation import Arguments

if TYPE_CHECKING:
    from hpcflow.program import Resources
    from hpcflow.program.spreading import Spread


@dataclass(frozen=True)
class Cost:
    """A rough estimate: `seconds` on one CPU core, peak `memory` in bytes over all workers, and a `note` for `plan`.

    A step whose memory exceeds the cluster's is refused, so give only the memory that it cannot do without. Contexts
    measure their rates from `flops`, so give those only if they can be counted beforehand.

    The rest is for `plan --cluster`. If `seconds` assumes so many `iterations`, the true number is learned from the
    result's part `counted_by`. `spread` says how many of some workers the op would take. Without it, an op on a lattice
    is taken to spread as a gauge field does, and any other to take the workers that its memory needs. `is_least`
    says that `seconds` is only a lower bound, so that the time of the step's earlier points counts in its place.
    """

    seconds: float = 0.0
    memory: int = 0
    note: str = ""
    flops: float = 0.0
    iterations: int = 0
    counted_by: str = "iterations"
    spread: Callable[[Resources], Spread] | None = field(default=None, compare=False, repr=False)
    is_least: bool = False


@dataclass(frozen=True)
class Declaration:
    """The keywords of an op's class statement.

    - `runs` is the implementation, as "module:name". A `@job` or a generator function runs as a job. Any other function
      runs as one task, and gets `Field`s whose blocks are local. Either takes `Op.arguments()` as keywords.
    - `gives` is the kind of the result.
    - `version` counts in the key. Raise it whenever the same arguments would give another result. The code of an op
      from another package counts in the key by itself.
    - `bulky` frees the result's `Field`s after their last use, unless the step says `keep: true` or an output holds
      them. The result's small parts are stored all the same.
    - `formulas` names the arguments whose texts may use params and axes without a `$`: see `Op.scope`.
    - `exports` lists further extensions that an output of the whole result may have: see `Op.export`.
    - `words` names the arguments in which numbers such as 1.10 and 007 arrive as the text that was typed, even if they
      come from params and axes.
    - `stops_itself` promises that a plain function obeys `current_task().timeout`, so it needs no process of its own.
    """

    name: str
    runs: str
    gives: str = "any"
    version: int = 1
    bulky: bool = False
    formulas: tuple[str, ...] = ()
    exports: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    stops_itself: bool = False


class Omitted(dict[str, Any]):
    """A mapping that the user did not give. It leaves no trace in the key, so an op can gain it and keep its keys."""


class Op(Arguments):
    """The base of all ops. Override the methods that you need.

    Only `arguments`, `plot` and `export` may import heavy libraries, since `check` calls the others.
    """

    declared: ClassVar[Declaration]
    exported_as: ClassVar[Mapping[str, type[Op]]] = {}
    """For some parts of the result, the op whose `exports` an output of that part may have."""
    _scope: Mapping[str, Any] = PrivateAttr(default_factory=dict)

    def __init_subclass__(cls, **declared: Any) -> None:
        """A subclass without keywords is no op itself, but holds arguments that several ops share."""
        super().__init_subclass__()
        if declared:
            cls.declared = Declaration(**declared)

    @model_validator(mode="before")
    @classmethod
    def _add_code_to_key(cls, given: Any, info: ValidationInfo) -> Any:
        if isinstance(context := info.context, ValidationContext) and not cls.__module__.startswith("hpcflow."):
            if cls not in context.memo:
                context.memo[cls] = op_digest(cls.__module__, cls.declared.runs)
            context.code.append(context.memo[cls])
        return given

    @property
    def scope(self) -> Mapping[str, Any]:
        """The params and axes that the `formulas` arguments name, at this point of the sweep. They count in the key.

        It is not yet set while pydantic's validators run, but is in `mistakes` and the methods after it.
        """
        return self._scope

    def mistakes(self) -> Iterable[Mistake]:
        """Checks across arguments. An `InputError` raised here or in `sketch` is a mistake of the step as a whole."""
        return ()

    def sketch(self) -> Sketch:
        """What is known of the result beforehand. It is called only if there are no mistakes, and may read a header."""
        return Sketch(self.declared.gives)

    def cost(self, workers: int) -> Cost:
        """An estimate for so many workers. It is called only if there are no mistakes; shapes may be None."""
        return Cost(memory=self.sketch().nbytes)

    def arguments(self) -> dict[str, Any]:
        """The implementation's keywords: each argument, with values for sketches and dicts for nested `Arguments`.

        An op with `formulas` also passes `scope`.
        """
        given: dict[str, Any] = _plain(dict(self))
        return given | {"scope": dict(self.scope)} if self.declared.formulas else given

    @classmethod
    def plot(cls, result: Any) -> Plot | str | None:
        """How the whole result is drawn, or the name of the one part to draw.

        By default an array is a line or a picture, labelled by the sketch's axes.
        """
        return None

    @classmethod
    def export(cls, result: Any, path: Path, extension: str) -> None:
        """Write the result, whose fields are local, in the format of one of `exports`. `path` has a temporary name."""
        raise NotImplementedError

    @classmethod
    def unkeyed(cls) -> frozenset[str]:
        """The names, as users write them, of the arguments that stay out of the key."""
        return frozenset(f.alias or name for name, f in cls.model_fields.items() if NOT_IN_KEY in f.metadata)

    @classmethod
    def unkeyed_defaults(cls) -> Mapping[str, Any]:
        """The defaults at which arguments stay out of the key, by the names that users write."""
        marked = {f.alias or name: f for name, f in cls.model_fields.items() if NOT_IN_KEY_AT_DEFAULT in f.metadata}
        return {name: f.get_default(call_default_factory=True) for name, f in marked.items()}


def _plain(value: Any) -> Any:
    """An argument as the implementation gets it."""
    match value:
        case Sketch(kind="array", value=list() | tuple()):
            import numpy as np

            return np.asarray(_plain(value.value))
        case Sketch():
            return _plain(value.value)
        case Arguments() | dict():
            return {name: _plain(item) for name, item in dict(value).items()}
        case list() | tuple() if type(value) in (list, tuple):
            return type(value)(map(_plain, value))
    return value
