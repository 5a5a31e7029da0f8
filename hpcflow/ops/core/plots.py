"""How a result is drawn, as plain data. The engine turns it into .png, .svg and the report's figures."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Series:
    """Values against `x`, by default 0, 1, 2... `error` gives bars to "points", and a band to a "line"."""

    y: Any
    x: Any = None
    error: Any = None
    label: str = ""
    style: Literal["points", "line"] = "points"


@dataclass(frozen=True)
class Plot:
    """Some series, or a 2-D `picture` whose rows run down the page, with its `extent` as Matplotlib has it."""

    series: Sequence[Series] = ()
    picture: Any = None
    extent: tuple[float, ...] | None = None
    x_label: str = ""
    y_label: str = ""
    log_y: bool = False
    title: str = ""
