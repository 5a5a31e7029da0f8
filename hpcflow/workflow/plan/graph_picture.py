"""The picture of `plan --graph`, as SVG: a box for each step, to the right of the steps that it uses.

The library graph-layout places the boxes and routes the arrows, by Sugiyama's method. This module only draws them.
"""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from typing import TypeAlias

from graph_layout import SugiyamaLayout

from hpcflow.workflow.plan.planner import StepPlan

Position: TypeAlias = tuple[float, float]

_WIDTH, _HEIGHT = 168, 62
_COLUMN_GAP, _ROW_GAP = 56, 14
_UNLIMITED = (1e7, 1e7)
"""The layout squeezes a graph into its canvas. So it gets a vast one, and the picture is cropped."""


def picture(steps: Sequence[StepPlan]) -> str:
    numbers = {step.name: number for number, step in enumerate(steps)}
    arrows = [(numbers[used], numbers[step.name]) for step in steps for used in step.uses]
    layout = SugiyamaLayout(
        nodes=[{} for _ in steps],
        links=[{"source": source, "target": target} for source, target in arrows],
        size=_UNLIMITED,
        layer_separation=_WIDTH + _COLUMN_GAP,
        node_separation=_HEIGHT + _ROW_GAP,
        orientation="left-to-right",
    )
    layout.run(center_graph=False)
    centres = [(node.x, node.y) for node in layout.nodes]
    routes = [[centres[a], *layout.edge_bends.get((a, b), []), centres[b]] for a, b in arrows]
    xs, ys = zip(*centres, *(position for route in routes for position in route), strict=True)
    left, top = min(xs) - _WIDTH / 2 - _ROW_GAP, min(ys) - _HEIGHT / 2 - _ROW_GAP
    width, height = max(xs) - min(xs) + _WIDTH + 2 * _ROW_GAP, max(ys) - min(ys) + _HEIGHT + 2 * _ROW_GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" '
            'font-family="sans-serif" font-size="12" text-anchor="middle">',
            '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto">'
            '<path d="M0 0 8 4 0 8z" fill="#667"/></marker><rect width="100%" height="100%" fill="white"/>',
            *(_arrow([(x - left, y - top) for x, y in route]) for route in routes),
            *(_box(step, x - left, y - top) for step, (x, y) in zip(steps, centres, strict=True)),
            "</svg>\n",
        ]
    )


def _arrow(route: Sequence[Position]) -> str:
    """The arrow curves only in the gaps between columns, so that it crosses no box."""
    x, y = route[0]
    path = f"M{x + _WIDTH / 2} {y}"
    for x, next_y in route[1:]:
        edge = x - _WIDTH / 2
        middle = edge - _COLUMN_GAP / 2
        path += f" H{edge - _COLUMN_GAP} C{middle} {y} {middle} {next_y} {edge - 6} {next_y} H{edge}"
        y = next_y
    return f'<path d="{path}" fill="none" stroke="#667" marker-end="url(#tip)"/>'


def _box(step: StepPlan, x: float, y: float) -> str:
    if step.to_run:
        fill, state = "#ffe9b8", f"{step.to_run:,} of {step.points:,} to run"
    else:
        fill, state = ("#d5eedb", "stored") if step.stored else ("#eeeeee", "not needed")
    left, top = x - _WIDTH / 2, y - _HEIGHT / 2
    lines = (
        f'<text x="{x}" y="{top + 19 + 17 * k}" font-weight="{400 if k else 700}">{escape(text[:22])}</text>'
        for k, text in enumerate([step.name, step.op, state])
    )
    return (
        f'<g><title>{escape(step.name)}</title><rect x="{left}" y="{top}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'rx="7" fill="{fill}" stroke="#667"/>{"".join(lines)}</g>'
    )
