"""The files that a workflow is to write. Their names and formats are checked here, before anything runs."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from hpcflow.errors import InputError, Place
from hpcflow.ops import Op, Sketch, sketch_of
from hpcflow.store import Store
from hpcflow.workflow.parse.step_axes import check_picks
from hpcflow.workflow.parse.sweeps import Axis, grid_indices, point_at
from hpcflow.workflow.parse.template_values import Point, Unresolved, valid_axes
from hpcflow.workflow.parse.templates import Pick, Reference
from hpcflow.workflow.plan.nodes import Dependency
from hpcflow.workflow.plan.sweep_graph import SweepGraph
from hpcflow.workflow.records.summary import RECORD, last_summary

FORMATS = (".json", ".csv", ".npy", ".h5", ".zarr", ".png", ".svg", ".txt")
_EDITIONS = {".csv": 2, ".h5": 2, ".zarr": 2}
"""Raise a format's number when its layout changes. Its files are then written again from the store."""


@dataclass(frozen=True, eq=False)
class OutputFile:
    """One file under --out.

    An output whose name uses some axes gives a file for each of their points. `point` is this file's, and `axes` are
    the remaining axes, which the file holds whole.
    """

    name: str
    template: Any
    place: Place
    point: Point
    axes: tuple[Axis, ...]

    def points(self) -> Iterator[Point]:
        return ({**self.point, **point_at(self.axes, index)} for index in grid_indices(self.axes))

    def describe(self, graph: SweepGraph) -> tuple[str, list[Dependency], Sketch]:
        """The file's key, the results that it uses, and the sketch of its value at the first point.

        The key follows from the nodes' present keys, so it changes when theirs do.
        """
        uses: list[Dependency] = []
        resolver = graph.sketch_resolver(uses)
        values = [resolver(self.template, point) for point in self.points()]
        labels = [axis.columns(spelled=self.suffix == ".csv") for axis in valid_axes(self.axes)]
        edition = [_EDITIONS[self.suffix]] if self.suffix in _EDITIONS else []
        return graph.hasher([self.title, labels, values, *edition]), uses, sketch_of(values[0])

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix.lower()

    @property
    def title(self) -> str:
        """What its values are called in a header or on an axis."""
        if isinstance(self.template, Reference):
            return (self.template.name, *self.template.parts)[-1]
        return PurePosixPath(self.name).stem


def expand_outputs(graph: SweepGraph, out: Path, store: Store) -> dict[OutputFile, tuple[str, list[Dependency]]]:
    """Each output file with its key and the results that it uses. Mistakes are reported to `workflow.source`."""
    workflow = graph.workflow
    outputs: dict[OutputFile, tuple[str, list[Dependency]]] = {}
    taken: dict[str, bool] = {}
    written = cache(lambda: last.outputs if (last := last_summary(out)) else {})
    inputs = {path.resolve() for path in graph.inputs}
    for name, template, place in workflow.outputs:
        check_picks(workflow, [template], axes_known=not workflow.source.problems)
        named = workflow.axes_of(name)
        axes = tuple(axis for axis in workflow.axes_of(template) if axis not in named)
        for index in grid_indices(named):
            try:
                text = graph.sketch_resolver([])(name, point_at(named, index))
                if not isinstance(text, str):
                    raise InputError("an output's name is text, and may use params and axes but no step")
                output = OutputFile(
                    _inside(text, out, store, taken, written), template, place, point_at(named, index), axes
                )
                if inputs and (out / output.name).resolve() in inputs:
                    raise InputError(f"the output '{text}' would replace a file that a step reads; choose another name")
                key, uses, sketch = output.describe(graph)
                _check_format(output, sketch, exporter(output, graph))
                outputs[output] = (key, uses)
            except Unresolved as error:
                workflow.report(error)
                break
            except InputError as error:
                workflow.source.complain(place, str(error), at_key=True)
                break
    return outputs


def _inside(name: str, out: Path, store: Store, taken: dict[str, bool], written: Callable[[], Collection[str]]) -> str:
    """Check that an output's name stays inside --out and replaces nothing of value, and return it normalised.

    `taken` maps each earlier output to True and each of their folders to False, and gains this one. `written` gives the
    outputs of the last run, which may be replaced even if they are folders.
    """
    path = PurePosixPath(os.path.normpath(name))
    if re.search("[\0\ud800-\udfff]", name) or any(len(part.encode()) > 200 for part in path.parts):
        raise InputError(f"{name!r:.40} cannot name a file, which takes at most 200 bytes of text")
    if path.is_absolute() or path.parts[:1] in ((), ("..",)) or name.startswith("~"):
        raise InputError(f"the output '{name}' leaves --out; name a file inside it, and choose the folder with --out")
    folder = (out / path).parent.resolve()
    if not folder.is_relative_to(out.resolve()):
        raise InputError(f"the output '{name}' leaves --out through a link, for {folder}")
    if path.parts[0] == RECORD or folder.is_relative_to(store.base.resolve()):
        raise InputError(f"the output '{name}' is among hpcflow's own files; choose another folder")
    if str(path) in taken or any(taken.setdefault(str(parent), False) for parent in path.parents):
        raise InputError(f"the output '{name}' collides with another; give each its own name")
    if (out / path).is_dir() and not (out / path / "zarr.json").is_file() and str(path) not in written():
        raise InputError(
            f"the output '{name}' would replace the folder {out / path}; move that, or choose another name"
        )
    taken[str(path)] = True
    return str(path)


def exporter(output: OutputFile, graph: SweepGraph) -> type[Op] | None:
    """If the output is one step's result, or a part that is like an op's result, that op, for the formats it offers."""
    template = output.template.value if isinstance(output.template, Pick) else output.template
    if not (isinstance(template, Reference) and (step := graph.workflow.steps.get(template.name)) and step.op):
        return None
    return step.op.exported_as.get(".".join(template.parts)) if template.parts else step.op


def _check_format(output: OutputFile, sketch: Sketch, op: type[Op] | None) -> None:
    formats = FORMATS + (op.declared.exports if op else ())
    suffix = output.suffix
    if isinstance(output.template, str) and suffix != ".txt":
        raise InputError(f"an output holds a result, so write ${output.template} and not {output.template}")
    if output.template is None:
        raise InputError(f"the output '{output.name}' has no value; give it one, such as $step")
    if sketch.kind == "file" or suffix in formats[len(FORMATS) :]:
        if output.axes:
            axis = output.axes[0].name
            raise InputError(f"there is a file for each '{axis}', so put ${{{axis}}} in the output's name")
    elif suffix not in formats:
        found = f"'{suffix}' is no output format" if suffix else f"the output '{output.name}' has no extension"
        raise InputError(
            f"{found}; hpcflow writes {', '.join(formats)}. For another format, let a `shell` step write the file, "
            "name it among the step's `files`, and give it as the output's value"
        )
    elif suffix == ".npy" and sketch.kind == "record":
        raise InputError(f"a .npy file holds one array, so name one of the parts: {', '.join(sketch.parts or ())}")
