"""Each member's share of a program, without the phases and the listed messages that concern only other members."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from hpcflow.program.control_flow import check_results
from hpcflow.program.exchanges import Exchange, Finish, Start
from hpcflow.program.phases import If, Phase, Program, Repeat, Run, flatten


def _differs(phase: Phase) -> bool:
    if isinstance(phase, Start | Finish):
        return phase.exchange.is_listed
    return isinstance(phase, Run) and phase.only is not None


def member_programs(program: Program, held: Sequence[Sequence[int]]) -> list[Program]:
    """For the members that hold these blocks, programs without inputs. What is the same for all is one object.

    Every member keeps every `Start`, `Finish` and loop, because they all count channels and passes alike.
    """
    check_results(program)
    # A member may make none of a result, which is then None on its blocks, as an input is that they lack.
    bare = replace(program, inputs=dict.fromkeys([*program.outputs, *program.scalars], ()))
    owner, members = {block: member for member, blocks in enumerate(held) for block in blocks}, range(len(held))

    @cache
    def exchanges(exchange: Exchange) -> list[Exchange]:
        return [exchange.for_blocks(blocks) for blocks in held]

    @cache
    def nested(phase: Repeat | If) -> list[Repeat] | list[If]:
        if isinstance(phase, Repeat):
            return [replace(phase, body=body) for body in split(phase.body)]
        return [If(phase.condition, *pair) for pair in zip(split(phase.then), split(phase.otherwise), strict=True)]

    def split(phases: Sequence[Phase]) -> list[list[Phase]]:
        shares: dict[int, list[Phase]] = defaultdict(list)
        for phase in phases:
            each: dict[int, Phase]
            if not any(map(_differs, flatten([phase]))):
                each = dict.fromkeys(members, phase)
            elif isinstance(phase, Start | Finish):
                each = dict(enumerate(map(type(phase), exchanges(phase.exchange))))
            elif isinstance(phase, Repeat | If):
                each = dict(enumerate(nested(phase)))
            else:
                each = {owner[block]: phase for block in phase.only if block in owner}  # type: ignore[union-attr]
            for member, share in each.items():
                shares[member].append(share)
        return [shares[member] for member in members]

    if not any(map(_differs, flatten(program.phases))):
        return [bare] * len(held)
    return [replace(bare, phases=phases) for phases in split(program.phases)]
