"""A plan as an SVG picture: a box for each step, below those that it uses."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape
from statistics import fmean

from hpcflow.workflow.plan.planner import StepPlan

_WIDTH, _HEIGHT, _GAP, _DROP, _LANE = 168, 62, 22, 46, 10
_FILLS = {"run": "#ffe9b8", "stored": "#d5eedb", "spared": "#eeeeee"}


def picture(steps: Sequence[StepPlan]) -> str:
    """`steps` come after those that they use. An arrow gets a lane of its own through each row that it crosses."""
    depth: dict[str, int] = {}
    rows: list[dict[str, list[str]]] = []
    routes = []
    for step in steps:
        depth[step.name] = 1 + max((depth[name] for name in step.uses), default=-1)
        rows += [{} for _ in range(depth[step.name] + 1 - len(rows))]
        above = []
        for name in step.uses:
            route = [name]
            for level in range(depth[name] + 1, depth[step.name]):
                route.append(f"{name} {level}")
                rows[level][route[-1]] = [route[-2]]
            above.append(route[-1])
            routes.append([*route, step.name])
        rows[depth[step.name]][step.name] = above

    def width(name: str) -> int:
        return _GAP + (_WIDTH if name in depth else _LANE)

    total = max(480, _GAP + max(sum(map(width, row)) for row in rows))
    at: dict[str, tuple[float, float]] = {}
    for level, row in enumerate(rows):
        left = (total - sum(map(width, row))) / 2
        for _, name in sorted((fmean([at[other][0] for other in above] or [0]), name) for name, above in row.items()):
            at[name] = (left + width(name) / 2, _GAP + level * (_HEIGHT + _DROP))
            left += width(name)
    height = len(rows) * (_HEIGHT + _DROP) + _GAP
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {total} {height}" width="{total}" '
            'font-family="sans-serif" font-size="12" text-anchor="middle">',
            '<marker id="tip" viewBox="0 0 8 8" refX="8" refY="4" markerWidth="7" markerHeight="7" orient="auto">'
            '<path d="M0 0 8 4 0 8z" fill="#667"/></marker><rect width="100%" height="100%" fill="white"/>',
            *(_arrow([at[name] for name in route]) for route in routes),
            *(_box(step, *at[step.name]) for step in steps),
            "</svg>\n",
        ]
    )


def _arrow(corners: list[tuple[float, float]]) -> str:
    path, x = f"M{corners[0][0]} {corners[0][1] + _HEIGHT}", corners[0][0]
    for next_x, y in corners[1:]:
        path += f" V{y - _DROP} C{x} {y - _DROP / 2} {next_x} {y - _DROP / 2} {next_x} {y - 4} V{y}"
        x = next_x
    return f'<path d="{path}" fill="none" stroke="#667" marker-end="url(#tip)"/>'


def _box(step: StepPlan, x: float, y: float) -> str:
    state = "run" if step.to_run else "stored" if step.stored else "spared"
    count = {"run": f"{step.to_run:,} of {step.points:,} to run", "stored": "stored", "spared": "not needed"}[state]
    texts = (
        f'<text x="{x}" y="{y + 19 + 17 * k}" font-weight="{400 if k else 700}">{escape(text[:22])}</text>'
        for k, text in enumerate([step.name, step.op, count])
    )
    return (
        f'<g><title>{escape(step.name)}</title><rect x="{x - _WIDTH / 2}" y="{y}" width="{_WIDTH}" height="{_HEIGHT}" '
        f'rx="7" fill="{_FILLS[state]}" stroke="#667"/>{"".join(texts)}</g>'
    )
