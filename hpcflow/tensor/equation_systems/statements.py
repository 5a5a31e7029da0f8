"""What a statement in index notation means.

A sum of products follows Einstein: each product is summed over the indices that occur nowhere else. The arguments of
functions, powers and divisions are element-wise. `sum`, `min` and `max` of one argument reduce it. Where a reader
could take an index either way, the statement is refused.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

from hpcflow.formula import (
    CONSTANTS,
    Call,
    Expression,
    FormulaError,
    Index,
    Name,
    Number,
    Operation,
    Statement,
    suggest,
    walk,
)
from hpcflow.tensor.equation_systems.ambiguity import ambiguous, require_clear_sums
from hpcflow.tensor.equation_systems.dataflow import Dataflow, Indexed, LoopStage, indices_of
from hpcflow.tensor.equation_systems.notation import (
    addends_of,
    all_indices,
    children_of,
    explicit_indices,
    factors_of,
    is_reduction,
    is_sum,
    is_uneven,
    term_of,
    unreduced_indices,
    with_children,
)
from hpcflow.tensor.local.indexed_arrays import Term
from hpcflow.tensor.semiring import MAX_PLUS, MAX_TIMES, MIN_PLUS

_SEMIRINGS = {("min", "+"): MIN_PLUS, ("max", "+"): MAX_PLUS, ("max", "*"): MAX_TIMES}
_NOT_ELEMENTWISE = {
    **dict.fromkeys(
        ("inv", "inverse", "pinv", "solve", "det", "eig", "eigh", "eigvals", "svd", "qr", "cholesky", "expm"),
        "their functions are element-wise. Compute a function of a whole matrix in a `python` step or with NumPy, "
        "and give the result among the tensors",
    ),
    **dict.fromkeys(("dot", "matmul", "einsum", "outer"), "write the indices, as in C[i,j] = A[i,k] * B[k,j]"),
    **dict.fromkeys(("trace", "tr"), "repeat the index, as in t = A[i,i]"),
    "diag": "repeat the index, as in d[i] = A[i,i]",
    "transpose": "swap the indices, as in B[i,j] = A[j,i]",
    "norm": "write sqrt(sum(abs(x) ** 2))",
    "mean": "divide sum(x) by the number of elements",
}


class StatementCompiler:
    """Adds statements to a dataflow graph.

    `values` has the number of each tensor's present value, and `numbers` has the named constants.
    """

    def __init__(self, dataflow: Dataflow, values: dict[str, int], numbers: Mapping[str, Any]) -> None:
        self.dataflow, self.values, self.numbers = dataflow, values, {**CONSTANTS, **numbers}
        self.sizes: dict[str, int] = {}
        self._lengths_seen: dict[str, set[int]] = {}

    def assign(self, statement: Statement) -> None:
        """Give the targets their new values. All right sides read the values from before the statement."""
        pairs = zip(statement.targets, statement.values, strict=True)
        self.values.update([(target.name, self.value(target, value, statement.operator)) for target, value in pairs])

    def condition(self, expression: Expression) -> int:
        """The number of the value of a loop's condition."""
        plain = not any(isinstance(node, Index) for node in walk(expression))
        if unreduced_indices(self._resolved(expression, plain)):
            raise FormulaError("the condition must be one number: reduce its tensors with sum(), min() or max()")
        return self.value(Name("until"), expression)

    def value(self, target: Name | Index, expression: Expression, operator: str | None = None) -> int:
        """The number of the value that `target operator= expression` would give the target."""
        plain = not any(isinstance(node, Index) for node in walk(target, expression))
        expression = self._resolved(expression, plain)
        old = self._resolved(target, plain) if operator else None
        if isinstance(old, Number):
            raise FormulaError(f"{target.name} is a constant: assign to another name", target.offset)
        if plain and old and not unreduced_indices(old) and unreduced_indices(expression):
            advice = "give it its axes first, or reduce the right side with sum()"
            raise FormulaError(f"{target.name} is one number, but the right side is a tensor: {advice}", target.offset)
        output = (
            term_of(target)
            if isinstance(target, Index)
            else tuple(unreduced_indices(old or expression))
            if plain
            else ()
        )
        if len(set(output)) < len(output):
            raise FormulaError(f"the target {target.name} has an index twice", target.offset)
        self._find_lengths([expression, *[old] * (old is not None)], output, target)  # type: ignore[list-item]
        require_clear_sums(expression, output)
        if old is None or operator in ("+", "-"):
            signed = Operation("neg", (expression,)) if operator == "-" else expression
            return self._sum(signed, output, self.values[target.name] if old else None)
        operands = [Indexed(value, output) for value in (self.values[target.name], self._sum(expression, output))]
        return self.dataflow.formula(Operation(str(operator), (Name("x0"), Name("x1"))), operands, output, self.sizes)

    def _resolved(self, node: Expression, plain: bool, primes: str = "") -> Expression:
        """The expression with numbers in place of constants, and with indices on every tensor.

        A statement is `plain` if it has no indices written. Its tensors then get implied ones, and those inside a
        reduction get others, with `primes`, so that the reduction takes every axis.
        """
        match node:
            case Name(name) | Index(name) if name in self.values:
                rank = len(self.dataflow.nodes[self.values[name]].shape)
                implied = tuple(Name(f"{k + 1}{primes} of {rank}") for k in range(rank if plain else 0))
                indices = node.indices if isinstance(node, Index) else implied
                if len(indices) != rank:
                    raise FormulaError(f"{name} has {rank} axes, but {len(indices)} indices here", node.offset)
                return Index(name, indices, offset=node.offset)
            case Name(name) if name in self.numbers:
                return Number(self.numbers[name], offset=node.offset)
            case Name(name) | Index(name) if name.endswith(".T") and name[:-2] in self.values:
                raise FormulaError(f"write a transpose with indices, as in B[i,j] = {name[:-2]}[j,i]", node.offset)
            case Call(function) if advice := _NOT_ELEMENTWISE.get(function.rpartition(".")[2]):
                raise FormulaError(f"equations have no {function}(): {advice}", node.offset)
            case Call(function, arguments, keywords) if function.rpartition(".")[2] == "sum" and (
                function != "sum" or len(arguments) != 1 or keywords
            ):
                advice = "its indices say which axes it takes, as in s[j] = sum(A[i,j])"
                raise FormulaError(f"write sum(...) around one argument: {advice}", node.offset)
            case Name(name) | Index(name):
                raise FormulaError(f"'{name}' is read before it has a value{suggest(name, self.values)}", node.offset)
            case Operation("list") | Call(keywords=[_, *_]):
                raise FormulaError("lists and keywords cannot stand in a tensor statement", node.offset)
        primes += "'" * is_reduction(node)
        return with_children(node, tuple(self._resolved(each, plain, primes) for each in children_of(node)))

    def _find_lengths(self, expressions: list[Expression], output: Term, target: Name | Index) -> None:
        """Find each index's length.

        An index that only the target has takes its length from the target's earlier value, or else from the earlier
        statements, if those agree.
        """
        self.sizes, source = {}, dict[str, str]()
        for node in (node for node in walk(*expressions) if isinstance(node, Index)):
            for index, length in zip(term_of(node), self.dataflow.nodes[self.values[node.name]].shape, strict=True):
                if self.sizes.setdefault(index, length) != length:
                    found = f"{self.sizes[index]} in {source[index]}, but {length} in {node.name}"
                    raise FormulaError(f"index {index} has length {found}", node.offset)
                source.setdefault(index, node.name)
                self._lengths_seen.setdefault(index, set()).add(length)
        if len({index.partition(" ")[2] for index in self.sizes}) > 1:
            raise FormulaError("these tensors differ in their number of axes: write their indices", target.offset)
        had = self.dataflow.nodes[self.values[target.name]].shape if target.name in self.values else ()
        for axis, index in enumerate(output):
            lengths = {had[axis]} if len(had) == len(output) else self._lengths_seen.get(index, set())
            if index not in self.sizes and len(lengths) != 1:
                raise FormulaError(f"the length of index {index} is unknown: use it on the right too", target.offset)
            self.sizes.setdefault(index, min(lengths, default=0))

    def _sum(self, node: Expression, output: Term, base: int | None = None, explicit: bool = False) -> int:
        """The value of `base` plus a sum of products.

        The terms that sum over no index are fused into one pass over the result. `explicit` says that the expression
        stands inside `sum()`.
        """
        fused: list[Expression] = []
        leaves: list[Indexed] = []
        contractions = []
        for sign, addend in addends_of(node):
            if set(unreduced_indices(addend)) <= set(output):
                term = self._elementwise(addend, set(output), leaves)
            elif set(output) <= set(indices_of((product := self._product(addend, output, explicit))[1])):
                contractions.append((sign * product[0], product[1]))
                continue
            else:
                kept = tuple(index for index in output if index in indices_of(product[1]))
                made = self.dataflow.contraction(product[1], kept, self.sizes, alpha=product[0])
                term = _leaf(Indexed(made, kept), leaves)
            fused.append(term if sign > 0 else Operation("neg", (term,)))
        if fused:
            base = self.dataflow.formula(reduce(_plus, fused), leaves, output, self.sizes, base)
        for alpha, factors in contractions:
            base = self.dataflow.contraction(
                factors, output, self.sizes, alpha=None if alpha == 1 else alpha, base=base
            )
        assert base is not None
        return base

    def _product(self, node: Expression, output: Term, explicit: bool) -> tuple[Any, list[Indexed]]:
        """A product's numerical factor, and its tensors."""
        factors, alpha, tensors = list(factors_of(node)), 1, []
        for index in explicit_indices(unreduced_indices(node).keys() - set(output)):
            having = [f for f in factors if index in unreduced_indices(f)]
            if explicit and all(unreduced_indices(a)[index] < 2 for f in having for _, a in addends_of(f)):
                continue
            if len(having) > 1 and not any(
                all(index in unreduced_indices(a) for _, a in addends_of(f)) for f in having
            ):
                raise ambiguous(index, node)
        for k, factor in enumerate(factors):
            outside = {*output, *unreduced_indices(*factors[:k], *factors[k + 1 :])}
            if isinstance(factor, Number):
                alpha *= factor.value  # type: ignore[assignment]
            elif is_sum(factor) and not (explicit and is_uneven(factor, outside)):
                kept = tuple(index for index in all_indices(factor) if index in outside)
                tensors.append(Indexed(self._sum(factor, kept, explicit=explicit), kept))
            else:
                self._refuse_ambiguity(factor, outside, explicit)
                tensors.append(self._tensor(factor, outside))
        return alpha, tensors

    def _refuse_ambiguity(self, factor: Expression, outside: set[str], explicit: bool) -> None:
        """Refuse an index that occurs only in a function or a division, as it might be summed there or outside."""
        counts = unreduced_indices(factor)
        stack = [factor]
        while stack:
            if is_reduction(node := stack.pop()):
                continue
            stack += children_of(node)
            for index in explicit_indices(
                i for i, count in unreduced_indices(node).items() if count == counts[i] and i not in outside
            ):
                sides = [index in unreduced_indices(child) for child in children_of(node)]
                in_one_addend = is_sum(node) and not all(sides) and counts[index] > 1
                bracketed = isinstance(node, Call) or (isinstance(node, Operation) and node.operator == "*")
                below = isinstance(node, Operation) and node.operator == "/"
                if in_one_addend or ((bracketed or below) and not explicit):
                    raise ambiguous(index, node)

    def _tensor(self, node: Expression, outside: set[str]) -> Indexed:
        """An expression as a value, with all its indices but those that reductions take."""
        if isinstance(node, Index):
            return Indexed(self.values[node.name], term_of(node))
        if isinstance(node, Call) and is_reduction(node):
            return self._reduction(node, outside)
        leaves: list[Indexed] = []
        formula = self._elementwise(node, {*outside, *unreduced_indices(node)}, leaves)
        output = indices_of(sorted(leaves, key=lambda leaf: -len(leaf.term)))
        return Indexed(self.dataflow.formula(formula, leaves, output, self.sizes), output)

    def _elementwise(
        self, node: Expression, outside: set[str], leaves: list[Indexed], varies: bool = False
    ) -> Expression:
        """An expression as an element-wise formula of the tensors that this adds to `leaves`.

        `varies` says that the enclosing formula changes in the loop. A constant part of it then becomes a leaf, so that
        it is computed only once.
        """
        if isinstance(node, Number):
            return node
        stages = [self.dataflow.nodes[self.values[each.name]].stage for each in walk(node) if isinstance(each, Index)]
        is_work = len(stages) > isinstance(node, Operation)
        if isinstance(node, Index) or is_reduction(node) or (varies and is_work and LoopStage.LOOP not in stages):
            return _leaf(self._tensor(node, outside), leaves)
        children = tuple(
            self._elementwise(each, outside, leaves, LoopStage.LOOP in stages) for each in children_of(node)
        )
        return with_children(node, children)

    def _reduction(self, node: Call, outside: set[str]) -> Indexed:
        """The value of `sum`, `min` or `max` of one argument.

        The last two become products in a semiring where they can.
        """
        (argument,) = node.arguments
        kept = tuple(index for index in all_indices(argument) if index in outside)
        if not unreduced_indices(argument).keys() - outside:
            advice = "give what it reduces an index that occurs nowhere outside it"
            raise FormulaError(f"{node.function}() has no index to reduce: {advice}", node.offset)
        if node.function == "sum":
            if not is_uneven(argument, outside):
                return Indexed(self._sum(argument, kept, explicit=True), kept)
            self._refuse_ambiguity(argument, outside, explicit=True)
            return Indexed(self.dataflow.contraction([self._tensor(argument, outside)], kept, self.sizes), kept)
        semiring, parts = MIN_PLUS if node.function == "min" else MAX_PLUS, (argument,)
        if isinstance(argument, Operation) and (node.function, argument.operator) in _SEMIRINGS:
            left, right = (unreduced_indices(side).keys() - outside for side in argument.operands)
            if left == right:
                semiring, parts = _SEMIRINGS[node.function, argument.operator], argument.operands  # type: ignore[assignment]
        factors = [self._tensor(part, {*outside, *unreduced_indices(argument)}) for part in parts]
        return Indexed(self.dataflow.contraction(factors, kept, self.sizes, semiring), kept)


def _leaf(tensor: Indexed, leaves: list[Indexed]) -> Name:
    """The name of a tensor in an element-wise formula. The tensor is added to `leaves` if it is new."""
    if tensor not in leaves:
        leaves.append(tensor)
    return Name(f"x{leaves.index(tensor)}")


def _plus(x: Expression, y: Expression) -> Expression:
    if isinstance(y, Operation) and y.operator == "neg":
        return Operation("-", (x, *y.operands))
    return Operation("+", (x, y))
