"""The Wick contractions of a baryon, closed or with one quark line left open."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import permutations, product
from operator import add

from hpcflow.lattice import Expression, adj, as_expression, diquark, epsilon, trace, trace_spin, transpose_spin
from hpcflow.qcd.hadrons.operators import BARYONS, OCTET, spin_matrices


@dataclass(frozen=True)
class Contraction:
    """One way to join the quarks a, b and c of the sink a (b^T G c) to those of the source, with the projector P.

    In a direct contraction, a is the source's lone quark too. In an `exchange`, b is.
    """

    G: Expression
    P: Expression
    exchange: bool

    def closed(self, a: Expression, b: Expression, c: Expression) -> Expression:
        lone, pair = self.P @ a, self._pair(b, c)
        return trace(lone @ pair) if self.exchange else trace(trace_spin(lone) @ trace_spin(pair))

    def opened(self, line: int, a: Expression, b: Expression, c: Expression) -> Expression:
        """The X for which `closed` is tr(X S), where S is a, b or c for the `line` 0, 1 or 2."""
        G, P = self.G, self.P
        match line, self.exchange:
            case 0, True:
                return self._pair(b, c) @ P
            case 0, False:
                return trace_spin(self._pair(b, c)) @ P
            case 1, True:
                return epsilon(P @ a, transpose_spin(G @ c @ adj(G)))
            case 2, True:
                return adj(G) @ transpose_spin(epsilon(b, P @ a)) @ G
        return epsilon(trace_spin(P @ a), transpose_spin(G @ (c if line == 1 else b) @ adj(G)))

    def _pair(self, b: Expression, c: Expression) -> Expression:
        return diquark(c @ adj(self.G), transpose_spin(self.G) @ b)


def weights(hadron: str) -> dict[tuple[bool, str], float]:
    """The weight of each contraction, by whether it is an exchange and by the flavours of its a, b and c.

    The sign of a permutation of quarks cancels that of the epsilon tensor. What remains is the symmetry of G, for each
    diquark whose two quarks must change places to bring the contraction into one of its two forms.
    """
    symmetry, found = -1 if hadron in OCTET else 1, defaultdict[tuple[bool, str], float](float)
    for (sink, sink_weight), (source, source_weight) in product(BARYONS[hadron].items(), repeat=2):
        for starts in permutations(range(3)):
            if all(flavour == source[start] for flavour, start in zip(sink, starts, strict=True)):
                swaps_sink = starts[2] == 0
                a, b, c = (0, 2, 1) if swaps_sink else (0, 1, 2)
                swaps_source = starts[c] == 1
                exchange, pair = starts[a] != 0, sink[b] + sink[c]
                flavours = sink[a] + (pair if exchange else "".join(sorted(pair, reverse=True)))
                found[exchange, flavours] += sink_weight * source_weight * symmetry ** (swaps_sink + swaps_source)
    return {key: weight for key, weight in found.items() if abs(weight) > 1e-12}


def _contractions(hadron: str, projector: str) -> Iterator[tuple[float, Contraction, str]]:
    for G, P in spin_matrices(hadron, projector):
        for (exchange, flavours), weight in weights(hadron).items():
            yield weight, Contraction(as_expression(G), as_expression(P), exchange), flavours


def baryon_density(hadron: str, projector: str, quarks: Mapping[str, Expression]) -> Expression:
    """The two-point function at each site."""
    terms = (
        weight * contraction.closed(*(quarks[each] for each in flavours))
        for weight, contraction, flavours in _contractions(hadron, projector)
    )
    return reduce(add, terms)


def baryon_spectators(hadron: str, projector: str, quarks: Mapping[str, Expression], flavour: str) -> Expression:
    """The X for which tr(X dS) is the change of `baryon_density` when that flavour's propagator changes by dS."""
    terms = (
        weight * contraction.opened(line, *(quarks[each] for each in flavours))
        for weight, contraction, flavours in _contractions(hadron, projector)
        for line in range(3)
        if flavours[line] == flavour
    )
    return reduce(add, terms)
