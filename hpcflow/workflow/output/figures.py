"""Draws a table: a swept number against its axis, a 1-D array as a line, and more dimensions as a picture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO, Literal

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hpcflow.errors import InputError
from hpcflow.ops import Plot, Series, find_op
from hpcflow.workflow.output.table import LabelledArray, StackedArray, Table
from hpcflow.workflow.parse.sweeps import Axis, grid_indices, label_at

MAX_PANELS = 12
MAX_LEGEND = 10
_MARKED = 100
"""A curve of up to this many points is drawn with markers."""
_PICTURE_ROWS = 8
"""A 2-D array with at most this many rows, and many more columns, is drawn as a curve for each row."""


def draw(table: Table, file: Path | BinaryIO, kind: str) -> None:
    plots = plots_of(table)
    if not plots:
        raise InputError(f"'{table.title}' has nothing to draw: that takes an array, or a number that is swept")
    notes = [f"the first {MAX_PANELS} of {len(plots)} panels"] * (len(plots) > MAX_PANELS)
    notes += [f"missing: {'; '.join(table.missing):.150}"] * bool(table.missing)
    plots = plots[:MAX_PANELS]
    across = min(len(plots), 2 if len(plots) <= 4 else 3)
    down = math.ceil(len(plots) / across)
    width, height = (6.4, 4.2) if len(plots) == 1 else (4.4, 3.1)
    with matplotlib.rc_context({"svg.hashsalt": "hpcflow", "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(width * across, height * down), layout="constrained")
        for position, plot in enumerate(plots, 1):
            _panel(figure, figure.add_subplot(down, across, position), plot)
        if notes:
            figure.supxlabel(_literal(". ".join(notes)), fontsize="small")
        figure.savefig(file, format=kind, dpi=130, metadata={"Date": None} if kind == "svg" else None)


def plots_of(table: Table) -> list[Plot]:
    panels: dict[str, dict[tuple[int, ...], Plot]] = {}
    for index, value in zip(grid_indices(table.axes), table.values, strict=True):
        for name, plot in _plots_of_value(table, value).items():
            panels.setdefault(name, {})[index] = plot
    return [plot for by_point in panels.values() for plot in _combined(table, by_point)]


def _plots_of_value(table: Table, value: Any) -> dict[str, Plot]:
    if (op := table.fact(value, "op")) and (own := find_op(op).plot(value)):
        if isinstance(own, Plot):
            return {"": own}
        value = {own: value[own]}
    columns = {
        name: column for name, column in table.stored_columns(value).items() if column.array.dtype.kind in "biufc"
    }
    error = None
    if columns.keys() >= {"value", "error"} and columns["value"].array.shape == columns["error"].array.shape:
        error, columns = columns["error"].array, {"value": columns["value"]}
    return {name: _default(name, column, error) for name, column in columns.items() if 0 not in column.array.shape}


def _default(name: str, column: LabelledArray, error: Any) -> Plot:
    """The plot of an array whose op has none of its own. Of more than two dimensions, the middle slice is drawn."""
    shape, dimensions, title = column.array.shape, list(column.dimensions), ""
    middles = [length // 2 for length in shape[:-2]]
    for middle in middles:
        along, labels = dimensions.pop(0)
        title += f", {along} = {labels[middle] if labels else middle}"
    region = (*(slice(k, k + 1) for k in middles), *(slice(0, length) for length in shape[-2:]))
    array = StackedArray.of(column.array).read(region).reshape(shape[-2:])
    error = None if error is None else StackedArray.of(error).read(region).reshape(shape[-2:])
    if array.ndim == 0:
        return Plot([Series(array, error=error)], y_label=name)
    curves = len(array) <= _PICTURE_ROWS and (dimensions[0][1] or len(array) * 4 < array.shape[-1])
    if array.ndim == 2 and error is None and not curves:
        (down, down_labels), (across, across_labels) = dimensions
        extent = *_edges(across_labels, array.shape[1]), *_edges(down_labels, len(array))[::-1]
        return Plot(picture=array, extent=extent, x_label=across, y_label=down, title=name + title)
    along, labels = dimensions[-1]
    x = None if labels is None else _positions(Axis(along, labels))[1]
    style: Literal["points", "line"] = "points" if array.shape[-1] <= _MARKED else "line"
    if array.ndim == 1:
        series = [Series(array, x, error, style=style)]
    else:
        rows = Axis(dimensions[0][0], dimensions[0][1] or range(len(array)))
        bars = [None] * len(array) if error is None else error
        series = [Series(row, x, bars[k], rows.label(k), style) for k, row in enumerate(array)]
    real = array.real.astype(float)
    return Plot(
        series,
        x_label=along,
        y_label=name,
        log_y=bool(real.min() > 0 and real.max() > 50 * real.min() and along == "t"),
    )


def _edges(labels: Sequence[Any] | None, length: int) -> tuple[float, float]:
    """Where a picture's axis begins and ends: by its labels if they are evenly spaced numbers, or else by index."""
    if labels and length > 1 and all(type(label) in (int, float) for label in labels):
        step = (labels[-1] - labels[0]) / (length - 1)
        if step and np.allclose(np.diff(labels), step, rtol=1e-6, atol=0):
            return labels[0] - step / 2, labels[-1] + step / 2
    return -0.5, length - 0.5


def _combined(table: Table, by_point: dict[tuple[int, ...], Plot]) -> list[Plot]:
    """Merge the plots of one part at all points of the sweep.

    Pictures get a panel each, curves share one panel, and single numbers become a curve along the longest axis.
    """
    first = next(iter(by_point.values()))
    if any(plot.picture is not None for plot in by_point.values()):
        return [
            replace(plot, title=f"{plot.title} {label_at(table.axes, index)}".strip())
            for index, plot in by_point.items()
        ]
    if not all(len(plot.series) == 1 and np.ndim(plot.series[0].y) == 0 for plot in by_point.values()):
        series = [
            replace(one, label=", ".join(filter(None, [label_at(table.axes, index), one.label])))
            for index, plot in by_point.items()
            for one in plot.series
        ]
        return [replace(first, series=series)]
    if not table.axes:
        return []
    along = max(range(len(table.axes)), key=lambda k: len(table.axes[k]))
    name, positions = _positions(table.axes[along])
    curves: dict[str, list[tuple[Any, Any, Any]]] = {}
    for index, plot in by_point.items():
        others = [
            axis.label(k) for position, (axis, k) in enumerate(zip(table.axes, index, strict=True)) if position != along
        ]
        curves.setdefault(", ".join(others), []).append(
            (positions[index[along]], plot.series[0].y, plot.series[0].error)
        )
    series = []
    for label, points in curves.items():
        x, y, error = zip(*points, strict=True)
        series.append(Series(y, x, None if any(e is None for e in error) else error, label))
    return [replace(first, series=series, x_label=name)]


def _positions(axis: Axis) -> tuple[str, list[Any]]:
    """An axis's title and its points' positions: its first column of distinct numbers, or else its labels as text."""
    for name, values in axis.columns().items():
        if all(type(value) in (int, float) for value in values) and len(set(values)) == len(values):
            return name, values
    return axis.name, [_literal(axis.label(k).partition("=")[2]) for k in range(len(axis))]


def _panel(figure: Figure, axes: Any, plot: Plot) -> None:
    axes.set(xlabel=_literal(plot.x_label), ylabel=_literal(plot.y_label))
    axes.set_title(_literal(plot.title), fontsize="medium")
    if plot.picture is not None:
        _picture(figure, axes, np.asarray(plot.picture), plot.extent)
        return
    whole = True
    for series in plot.series:
        y = np.atleast_1d(np.asarray(series.y))
        x = np.arange(len(y)) if series.x is None else np.atleast_1d(series.x)
        whole &= x.dtype.kind in "iu"
        both_parts = y.dtype.kind == "c" and not plot.log_y and np.abs(y.imag).max() > 1e-6 * np.abs(y.real).max()
        error = None if series.error is None else np.atleast_1d(np.asarray(series.error))
        for name, part in {"re": np.real, "im": np.imag}.items() if both_parts else [("", np.real)]:
            _series(axes, x, part(y), None if error is None else np.abs(part(error)), series, name)
    if whole:
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 4, 5, 10]))
    if plot.log_y:
        axes.set_yscale("log")
    axes.grid(alpha=0.25)
    if 0 < len(axes.get_legend_handles_labels()[1]) <= MAX_LEGEND:
        axes.legend(fontsize="small", frameon=False)


def _picture(figure: Figure, axes: Any, picture: Any, extent: tuple[float, ...] | None) -> None:
    """Draw a 2-D array. With values of both signs, the colours are centred on zero.

    A few spikes, as at the source of a wave, are then left out of the colour scale.
    """
    values = np.abs(picture) if picture.dtype.kind == "c" else picture.astype(float)
    finite, scale, extend = values[np.isfinite(values)], {}, "neither"
    if finite.size and min(-finite.min(), finite.max()) > 0.05 * (most := np.abs(finite).max()):
        if 1e-3 * most < (bulk := np.quantile(np.abs(finite), 0.995)) < 0.2 * most:
            most, extend = bulk, "both"
        scale = {"cmap": "RdBu_r", "vmin": -most, "vmax": most}
    image = axes.imshow(values, aspect="auto", extent=extent, **scale)
    if max(values.shape) <= 2 * min(values.shape):
        axes.set_box_aspect(values.shape[0] / values.shape[1])
    figure.colorbar(image, label="magnitude" if picture.dtype.kind == "c" else "", extend=extend)


def _series(axes: Any, x: Any, y: Any, error: Any, series: Series, part: str) -> None:
    label = _literal(f"{series.label} {part}".strip())
    if series.style == "points":
        line = "-" if error is None else "none"
        axes.errorbar(x, y, error, marker="o", markersize=4, linestyle=line, linewidth=0.8, capsize=2, label=label)
    else:
        [drawn] = axes.plot(x, y, label=label)
        if error is not None:
            axes.fill_between(x, y - error, y + error, color=drawn.get_color(), alpha=0.25, linewidth=0)


def _literal(text: str) -> str:
    """Escape dollars, between which Matplotlib would read a formula."""
    return text.encode(errors="backslashreplace").decode().replace("$", r"\$")
