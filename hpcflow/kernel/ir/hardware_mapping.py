"""Which hardware runs each level of a hierarchy."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from hpcflow.kernel.ir.hierarchy import Spec, hw_scope
from hpcflow.kernel.ir.recorder import TraceError

MAX_GROUP = 1024

Role = Literal["device", "groups", "slots", "lanes", "flat"]
_SCOPES = {"device": hw_scope.device, "groups": hw_scope.block, "slots": hw_scope.thread, "lanes": hw_scope.thread}


@dataclass(frozen=True)
class MappedLevel:
    """A level of a hierarchy, and the `role` of the hardware that runs it.

    A "flat" level is a lone `par`, spread over both groups and lanes. It and "groups" get their width at launch.
    """

    role: Role
    width: int
    synchronizable: bool
    memory: int


@dataclass(frozen=True)
class HardwareMapping:
    """All that compiled code depends on in a hierarchy. Launches that differ only in their outer width share one."""

    levels: tuple[MappedLevel, ...]
    slots: int
    lanes: int

    @property
    def cooperative(self) -> bool:
        """Whether all groups must run at once."""
        outer = [level for level in self.levels if level.role in ("device", "groups", "flat")]
        return any(level.role != "device" for level in outer) and any(level.synchronizable for level in outer)

    @property
    def per_group(self) -> int:
        """How many members of the outer level one group holds."""
        return self.lanes if self.levels[-1].role == "flat" else 1

    def global_memory(self) -> list[int]:
        """Bytes of scratch memory for each level that lives outside the groups, in whole cache lines."""
        return [-(-level.memory // 64) * 64 * (level.role not in ("slots", "lanes")) for level in self.levels]


def map_levels(spec: Spec, default_lanes: int, lockstep: bool) -> tuple[HardwareMapping, int]:
    """A hierarchy's mapping, and its outer width, which is 0 if the device should choose.

    With `lockstep`, as on a CPU, only the lanes of a vector run at once. So a middle `con` level is merged into them.
    """
    specs = spec.levels
    roles: list[Role] = []
    if len(specs) > 1 and spec.scope == hw_scope.device:
        if spec.width > 1:
            raise TraceError(f"{spec} asks for {spec.width} devices, but a worker is one device: use more blocks")
        roles = ["device"]
    match specs[len(roles) :]:
        case [only] if hw_scope.thread not in only.scope:
            roles += ["groups"]
        case [only]:
            roles += ["lanes" if only.synchronizable or hw_scope.block not in only.scope else "flat"]
        case [_, _]:
            roles += ["groups", "lanes"]
        case [_, _, _]:
            roles += ["groups", "slots", "lanes"]
        case _:
            raise TraceError(f"{spec} is too deep: below a hw_scope.device level there is room for three")
    levels, outer = [], 1
    for role, level in zip(roles, specs, strict=True):
        if role in _SCOPES and _SCOPES[role] not in level.scope:
            raise TraceError(f"in {spec}, the place of {level} needs hw_scope.{_SCOPES[role].name}")
        if role in ("groups", "flat"):
            outer, width = level.width, 0
        else:
            width = level.width or (default_lanes if role == "lanes" else 1)
        levels.append(MappedLevel(role, width, level.synchronizable, level.memory))
    widths = {level.role: level.width for level in levels}
    slots, lanes = widths.get("slots", 1), default_lanes if "flat" in widths else widths.get("lanes", 1)
    if slots * lanes > MAX_GROUP:
        raise TraceError(
            f"{spec} has {slots * lanes} threads in a block, and at most {MAX_GROUP} fit: add an outer level"
        )
    if lockstep and any(level.role == "slots" and level.synchronizable for level in levels):
        slots, lanes = 1, math.prod((slots, lanes))
    return HardwareMapping(tuple(levels), slots, lanes), outer
