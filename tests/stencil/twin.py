"""Evolution in plain NumPy, a whole array at a time, and random problems for it."""

import numpy as np

from tests.halo.padding import pad, random_boundary

WIDTH = 6


class Padded(np.ndarray):
    """A field whose [offsets] shift it."""

    def __getitem__(self, offset):
        offset = np.atleast_1d(offset)
        self.offsets.append(offset)
        return self.padded[tuple(slice(WIDTH + d, WIDTH + d + n) for d, n in zip(offset, self.shape, strict=True))]

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array[()] if return_scalar else array.view(np.ndarray)


def evolve(fields, update, steps, interior=False, sources=(), receivers=None, reduce=None):
    """Temporaries may not be read at offsets, and points lie on cells."""
    values = {name: np.array(each["init"]) for name, each in fields.items()}
    first = next(iter(values.values()))
    offsets, names = [np.zeros(first.ndim, int)], dict(zip("ijkl", np.indices(first.shape, first.dtype), strict=False))
    names |= {"where": np.where, "sqrt": np.sqrt}

    def namespace():
        for name, array in values.items():
            names[name] = array.copy().view(Padded)
            names[name].padded = pad(array, [(WIDTH, WIDTH)] * array.ndim, fields[name]["boundary"])
            names[name].offsets = offsets
        return names

    for statement in update:
        exec(statement, namespace() | {"n": 0}, names)
    below, above = (-np.min(offsets, axis=0), np.max(offsets, axis=0)) if interior else (offsets[0], offsets[0])
    updated = tuple(map(slice, below, first.shape - above))
    traces = {name: [] for name in receivers or {}}
    for names["n"] in range(steps):
        for statement in update:
            exec(statement, namespace())
            for name, array in values.items():
                array[updated] = np.asarray(names[name])[updated]
        for source in sources:
            values[source["field"]][tuple(source["at"])] += first.dtype.type(source["signal"][names["n"]])
        for name, trace in traces.items():
            trace.append(values[receivers[name]["field"]][tuple(np.transpose(receivers[name]["at"]))])
    over = {
        kind: lambda x, kind=kind: getattr(np, kind)(np.asarray(x, float)[updated]) for kind in ("sum", "max", "min")
    }
    return values | traces | {name: eval(text, namespace() | over) for name, text in (reduce or {}).items()}


def random_problem(rng, shape, dtype, radius=2):
    rank, names = len(shape), ["u", "v", "w"][: rng.integers(1, 4)]
    shared = random_boundary(rng, rank)

    def field():
        boundary = shared if rng.random() < 0.8 else random_boundary(rng, rank)
        return {"init": start if rng.random() < 0.5 else rng.random(shape).astype(dtype), "boundary": boundary}

    def load():
        offset = rng.integers(-radius, radius + 1, rank) * (rng.random(rank) < 0.6)
        return f"{rng.choice(names)}{offset.tolist()}"

    def formula():
        extras = [
            "",
            "",
            f" + {'ijkl'[rng.integers(rank)]} / 16",
            " + n / 8",
            f" * where({load()} > 0.5, 0.9, 0.25 - u / (1 + u * u))",
        ]
        return f"0.3 * {load()} - {load()} / 3 + 0.4 * {rng.choice(names)}{rng.choice(extras)}"

    def statements():
        a, b = rng.permutation(names * 2)[:2]
        together = [f"{a}, {b} = {formula()}, {a}"] if a != b else [f"{a} = {formula()}"]
        choices = [
            [f"{a} = {formula()}"],
            together,
            together,
            [f"{a} = {b}"],
            [f"t = {formula()}", f"{a} = t / (1 + {b} * {b})"],
        ]
        return choices[rng.integers(len(choices))]

    def cell():
        return [
            int(rng.integers(radius, n - radius) if interior else rng.choice([0, n - 1, rng.integers(n)]))
            for n in shape
        ]

    start, steps = rng.random(shape).astype(dtype), int(rng.integers(1, 12))
    interior = min(shape) > 2 * radius and rng.random() < 0.25
    return {
        "fields": {name: field() for name in names},
        "update": [line for _ in range(rng.integers(1, 4)) for line in statements()],
        "steps": steps,
        "interior": interior,
        "sources": [{"field": name, "at": cell(), "signal": rng.random(steps)} for name in names if rng.random() < 0.4],
        "receivers": {"heard": {"field": str(rng.choice(names)), "at": [cell() for _ in range(3)]}},
        "reduce": {"total": f"sum({load()})", "top": "max(u) - min(u)"},
    }
