"""Contractions on two workers, beside dask.array, NumPy, pytblis, Numba and PySCF."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import dask.array as da
import numpy as np
from distributed import Client, get_task_stream, wait

import hpcflow
from benchmarks.harness import Row, cluster, gemm_rate, interleaved, main, peak_memory, seconds
from hpcflow import tensor
from hpcflow.cluster import local_cluster
from hpcflow.field import Distribution, Field
from hpcflow.kernel import get_device
from hpcflow.program import Program, Run, run


def lengths(**groups: int) -> dict[str, int]:
    return {index: length for indices, length in groups.items() for index in indices}


SQUARE = ("ik,kj->ij", lengths(ijk=4096))
COUPLED_CLUSTER = [("abcd,cdij->abij", lengths(abcd=64, ij=16)), ("acik,cbkj->abij", lengths(abc=64, ijk=16))]
UNTUNED = [
    ("bik,bkj->bij", lengths(b=96, ijk=320)),
    ("abcd,ebfd->afce", lengths(abcdef=44)),
    ("ai,aj->ij", lengths(a=100_000, ij=240)),
    ("pqrs,qt->ptrs", lengths(pqrst=72)),
    ("abie,ecjk->abcijk", lengths(abc=36, e=120, ijk=8)),
    ("asb,bc,csd->ad", lengths(abcd=1100, s=4)),
]


def shapes_of(spec: str, sizes: dict[str, int]) -> list[tuple[int, ...]]:
    return [tuple(sizes[index] for index in term) for term in spec.partition("->")[0].split(",")]


def distributed(shapes, halved: int) -> list[da.Array]:
    """New operands, halved along their first axes. Dask keeps what it once moved, so old ones would favour a rerun."""
    rng = np.random.default_rng()
    chunks = [[-(-n // 2) if axis < halved else n for axis, n in enumerate(shape)] for shape in shapes]
    arrays = [
        da.random.default_rng(rng.integers(2**62)).random(s, chunks=tuple(c))
        for s, c in zip(shapes, chunks, strict=True)
    ]
    arrays = [array.persist() for array in arrays]
    wait(arrays)
    return arrays


def dask_calls(spec: str) -> dict[str, Callable]:
    """Each way to say a contraction in dask.array."""
    terms, output = spec.partition("->")[0].split(","), spec.partition("->")[2]
    # Of three operands, dask.array.einsum repeats the first product for every chunk of the third.
    calls = {"einsum": lambda *arrays: da.einsum(spec, *arrays, optimize=True)} if len(terms) == 2 else {}

    def tensordot(*arrays):
        result, have = arrays[0], terms[0]
        for array, term in zip(arrays[1:], terms[1:], strict=True):
            shared = [index for index in have if index in term]
            result = da.tensordot(result, array, ([*map(have.index, shared)], [*map(term.index, shared)]))
            have = "".join(index for index in have + term if index not in shared)
        return result.transpose([*map(have.index, output)])

    if not any(index in terms[0] and index in terms[1] for index in output):
        calls["tensordot"] = tensordot
    if spec in ("ik,kj->ij", "bik,bkj->bij"):
        calls["matmul"] = da.matmul
    return calls


def settled(measure: Callable[[], object]) -> float:
    """BLAS and OpenMP threads spin for a while after their work, which would count against whatever runs next."""
    taken = seconds(measure)
    time.sleep(0.1)
    return taken


def compare(spec: str, sizes: dict[str, int]) -> dict[str, float]:
    """Seconds by contender. The chunks and the call are those that suit dask.array best, but for the "other" chunks."""
    import pytblis

    shapes, calls = shapes_of(spec, sizes), dask_calls(spec)

    def on_fields(halved: int) -> float:
        fields = list(map(Field.from_dask, distributed(shapes, halved)))
        return seconds(lambda: hpcflow.contract(spec, *fields))

    def lazily(call: Callable, halved: int) -> float:
        arrays = distributed(shapes, halved)
        return seconds(lambda: wait(call(*arrays).persist()))

    # With many chunks, dask.array.einsum makes a partial result for each, and takes several times as long.
    choices = [(name, halved) for name in calls for halved in (1, 2) if name != "einsum" or halved == 1]
    tried = {(name, halved): lazily(calls[name], halved) for name, halved in choices}
    name, halved = min(tried, key=tried.get)
    local = [np.random.default_rng(0).random(shape) for shape in shapes]
    measures = {
        "hpcflow": lambda: on_fields(halved),
        "lazy": lambda: lazily(lambda *arrays: hpcflow.contract(spec, *arrays), halved),
        "dask.array": lambda: lazily(calls[name], halved),
        "NumPy": lambda: settled(lambda: np.einsum(spec, *local, optimize=True)),
    }
    times = interleaved(measures, 3)
    other = min(taken for (_, each), taken in tried.items() if each != halved) / on_fields(3 - halved)
    tblis = min(settled(lambda: pytblis.einsum(spec, *local)) for _ in range(2))
    return times | {"pytblis": tblis, "other": other}


SPEED_UPS: list[tuple[float, float]] = []


def speed_ups(cases, device: str) -> Iterator[Row]:
    with cluster(device):
        for spec, sizes in cases:
            times = compare(spec, sizes)
            SPEED_UPS.append((times["dask.array"] / times["hpcflow"], other := times.pop("other")))
            flops = tensor.plan(spec, *shapes_of(spec, sizes), machine=tensor.Machine()).flops
            rates = ", ".join(f"{name} {1e-9 * flops / taken:.0f}" for name, taken in times.items())
            yield Row(
                spec, SPEED_UPS[-1][0], "x dask.array", 1, note=f"GFlop/s: {rates}; {other:.2f} x on other chunks"
            )
            yield Row("  through the lazy array", times["dask.array"] / times["lazy"], "x dask.array", 1)
            if (spec, sizes) == SQUARE:
                yield Row("  4096^3, fp64", 100 * times["NumPy"] / times["hpcflow"], "% of G", 90)


def square(device: str) -> Iterator[Row]:
    return speed_ups([SQUARE], device)


def coupled_cluster(device: str) -> Iterator[Row]:
    return speed_ups(COUPLED_CLUSTER, device)


def untuned(device: str) -> Iterator[Row]:
    """Ends with the mean over these shapes and those of the sections before."""
    yield from speed_ups(UNTUNED, device)
    best, other = map(statistics.geometric_mean, zip(*SPEED_UPS, strict=True))
    yield Row(
        f"geometric mean of {len(SPEED_UPS)} shapes", best, "x dask.array", 2, note=f"{other:.2f} x on other chunks"
    )


def in_process(device: str) -> Iterator[Row]:
    """NumPy arrays, small and large, with no cluster."""
    for spec, sizes in [
        ("ik,kj->ij", lengths(ijk=8)),
        ("ik,kj->ij", lengths(ijk=200)),
        COUPLED_CLUSTER[1],
        *UNTUNED[1::2],
    ]:
        arrays = [np.random.default_rng(0).random(shape) for shape in shapes_of(spec, sizes)]
        count = max(1, min(200, 10**8 // math.prod(sizes.values())))
        calls = {"hpcflow": hpcflow.contract, "NumPy": lambda *given: np.einsum(*given, optimize=True)}

        def repeated(call: Callable, spec=spec, arrays=arrays, count=count) -> Callable[[], float]:
            return lambda: settled(lambda: [call(spec, *arrays) is None for _ in range(count)]) / count

        times = interleaved({name: repeated(call) for name, call in calls.items()}, 3)
        note = f"{1e3 * times['hpcflow']:.3g} ms, lengths up to {max(sizes.values())}"
        yield Row(f"{spec} on NumPy arrays", times["NumPy"] / times["hpcflow"], "x numpy.einsum", note=note)


def min_plus(device: str, n: int = 2048) -> Iterator[Row]:
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def loop(a, b):
        c = np.full((len(a), b.shape[1]), 1e300)
        for first in numba.prange(len(a) // 16):  # Sixteen rows share each row of b while it is in cache.
            for k in range(len(b)):
                for i in range(16 * first, 16 * first + 16):
                    x, row, other = a[i, k], c[i], b[k]
                    for j in range(len(row)):
                        row[j] = min(row[j], x + other[j])
        return c

    with cluster(device):
        fields = list(map(Field.from_dask, distributed([(n, n)] * 2, 1)))
        a, b = map(np.array, fields)
        np.testing.assert_array_equal(hpcflow.contract("ik,kj->ij", *fields, semiring="min-plus"), loop(a, b))
        ours = {"on two workers": fields, "on NumPy arrays": (a, b)}
        measures = {
            name: lambda x=x: seconds(lambda: hpcflow.contract("ik,kj->ij", *x, semiring="min-plus"))
            for name, x in ours.items()
        }
        times = interleaved(measures | {"Numba": lambda: settled(lambda: loop(a, b))}, 3)
    for name in ours:
        note = f"{2e-9 * n**3 / times[name]:.0f} against {2e-9 * n**3 / times['Numba']:.0f} G operations/s"
        yield Row(f"min-plus, {n}^3, {name}", times["Numba"] / times[name], "x Numba", 2, note=note)


def ccsd(device: str) -> Iterator[Row]:
    """Water in cc-pVTZ. Our time is the whole call's, and PySCF's is that of its iterations, both with DIIS."""
    from pyscf import ao2mo, cc, gto, scf

    from hpcflow import chem

    water = gto.M(atom="O 0 0 0; H 0 0.757 0.587; H 0 -0.757 0.587", basis="cc-pvtz", verbose=0)
    reference = scf.RHF(water).run(conv_tol=1e-11)
    orbitals, peer = reference.mo_coeff, cc.CCSD(reference).set(conv_tol=1e-9, conv_tol_normt=1e-7)
    one, two = (
        orbitals.T @ reference.get_hcore() @ orbitals,
        ao2mo.restore(1, ao2mo.full(water, orbitals), len(orbitals)),
    )
    integrals, theirs, found = chem.molecular_orbitals(one, two, water.nelectron, water.energy_nuc()), peer.ao2mo(), {}
    with cluster(device) as client:
        placed = {
            name: on_workers(client, part) if isinstance(part, Field) else part
            for name, part in vars(integrals).items()
        }
        measures = {
            "hpcflow": lambda: (
                seconds(lambda: found.update(chem.ccsd(chem.Integrals(**placed), 1e-7))) / found["iterations"]
            ),
            "PySCF": lambda: settled(lambda: peer.kernel(eris=theirs, t1=0 * theirs.fock[:5, 5:])) / peer.cycles,
        }
        times = interleaved(measures, 3)
    np.testing.assert_allclose(found["energy"], peer.e_corr, atol=1e-7, rtol=0)
    note = f"{1e3 * times['hpcflow']:.0f} against {1e3 * times['PySCF']:.0f} ms"
    yield Row("CCSD iteration, water in cc-pVTZ", times["PySCF"] / times["hpcflow"], "x PySCF", 1, note=note)


def on_workers(client: Client, field: Field) -> Field:
    return Field(field.distribution, tuple(client.scatter(list(field.blocks), hash=False)), field.dtype)


def model(device: str) -> Iterator[Row]:
    """The plan's time and memory against the run's. Memory is the rise of all workers, operands included."""
    cases = [
        SQUARE,
        ("abcd,ebfd->afce", lengths(abcdef=62)),
        ("ai,aj->ij", lengths(a=40_000, ij=1200)),
        ("acik,cbkj->abij", lengths(abc=150, ijk=26)),
    ]
    for spec, sizes in cases:
        with cluster(device):
            tensor.calibrate(again=True)
            with peak_memory() as risen:
                fields = list(map(Field.from_dask, distributed(shapes_of(spec, sizes), 2)))
                plan = tensor.plan(spec, *fields)
                taken = seconds(lambda plan=plan, fields=fields: plan.run(*fields))
            note = f"{plan.seconds:.2f} s planned, {taken:.2f} s taken"
            yield Row(f"{spec}: error of the time", 100 * abs(plan.seconds / taken - 1), "%", 30, True, note)
            yield Row(
                "  peak memory",
                100 * risen() / (2 * plan.memory),
                "% of the plan's",
                100,
                True,
                f"{risen() / 1e6:.0f} MB",
            )


def out_of_core(device: str, limit: int = 400 * 2**20) -> Iterator[Row]:
    """Two operands on disk that come to twice the memory of both workers."""
    import zarr

    rows, chunk = 4 * limit // (2 * 8 * 512), np.random.default_rng(0).random((2048, 512))
    with (
        tempfile.TemporaryDirectory() as folder,
        local_cluster(2, device=device, dashboard=False, memory=2 * limit) as client,
    ):
        a, b = (
            zarr.create_array(Path(folder, name), shape=(rows, 512), chunks=chunk.shape, dtype=float, compressors=None)
            for name in "ab"
        )
        for start in range(0, rows, len(chunk)):
            a[start : start + len(chunk)] = b[start : start + len(chunk)] = chunk
        found = {}
        taken = seconds(lambda: found.update(c=hpcflow.contract("ai,aj->ij", a, b)))
        np.testing.assert_allclose(found["c"], rows / len(chunk) * chunk.T @ chunk)
        peak = max(
            client.run(lambda: int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024).values()
        )
    yield Row(
        "operands twice the workers' memory",
        100 * peak / limit,
        "% of a worker's limit",
        100,
        True,
        f"{2 * a.nbytes / 1e9:.2f} GB in {taken:.1f} s",
    )


def traffic(device: str, n: int = 65536) -> Iterator[Row]:
    """From plans alone. No product with its data spread evenly can receive less than 3 n^2 (P^(-2/3) - 1/P) words."""
    for workers in (64, 256, 1024, 4096):
        machine = tensor.Machine(workers, memory=16 * 10**9, one_host=False)
        flat, best = (tensor.plan("ik,kj->ij", (n, n), (n, n), machine=machine, layers=layers) for layers in (1, None))
        bound = 8 * 3 * n**2 * (workers ** (-2 / 3) - 1 / workers)
        note = f"grid {best.trees[0].subject}; 2-D {flat.bytes_moved / 1e6:.0f} MB; lower bound {bound / 1e6:.0f} MB"
        yield Row(f"{n}^3 on {workers} workers", best.bytes_moved / 1e6, "MB received by each", note=note)
        yield Row("  saved by layers", 100 * (1 - best.bytes_moved / flat.bytes_moved), "%")


def _random(block, shape):
    return block.device.xp.random.rand(*shape)


def on_gpu(device: str, n: int = 8192) -> Iterator[Row]:
    gpu, rate = get_device(device), 2e-9 * n**3

    def synchronized(call: Callable[[], object]) -> Callable[[], float]:
        return lambda: seconds(lambda: (call(), gpu.synchronize()))

    a, b = (gpu.xp.random.rand(n, n) for _ in range(2))
    gpu.xp.testing.assert_allclose(hpcflow.contract("ik,kj->ij", a, b), a @ b, rtol=1e-12)
    ours = synchronized(lambda: hpcflow.contract("ik,kj->ij", a, b))
    found = interleaved({"G": lambda: gemm_rate(device, n), "CuPy arrays": lambda: rate / ours()})
    yield Row(
        f"{n}^3, fp64, CuPy arrays",
        100 * found["CuPy arrays"] / found["G"],
        "% of G",
        90,
        note=f"G is {found['G']:.0f} GFlop/s",
    )
    paths = interleaved({"min-plus": synchronized(lambda: hpcflow.contract("ik,kj->ij", a, b, semiring="min-plus"))}, 1)
    yield Row(f"min-plus, {n}^3, fp64", rate / paths["min-plus"], "G operations/s")
    spec, sizes = "acik,cbkj->abij", lengths(abc=192, ijk=32)
    x, y = (gpu.xp.random.rand(*shape) for shape in shapes_of(spec, sizes))
    ring = interleaved(
        {
            "ours": synchronized(lambda: hpcflow.contract(spec, x, y)),
            "CuPy": synchronized(lambda: gpu.xp.einsum(spec, x, y)),
        }
    )
    yield Row(
        spec,
        ring["CuPy"] / ring["ours"],
        "x cupy.einsum",
        note=f"{2e-9 * math.prod(sizes.values()) / ring['ours']:.0f} GFlop/s",
    )

    def operand():
        outcome = yield Program("random", 1, [Run(_random, (n, n), makes="x")], outputs=["x"])
        return Field(Distribution.even((n, n)), outcome.outputs["x"], np.dtype(float))

    with cluster(device):
        fields, spans = [run(operand), run(operand)], []

        def on_worker() -> float:
            with get_task_stream() as stream:
                taken = seconds(lambda: hpcflow.contract("ik,kj->ij", *fields))
            spans.append(sum(s["stop"] - s["start"] for task in stream.data for s in task["startstops"]))
            return rate / taken

        whole = interleaved({"call": on_worker})["call"]
    note = f"the whole call, with Dask's round trips, reaches {100 * whole / found['G']:.0f}%"
    yield Row(
        f"{n}^3, fp64, a worker's task", 100 * rate / statistics.median(spans) / found["G"], "% of G", 90, note=note
    )


if __name__ == "__main__":
    sections = (square, coupled_cluster, untuned, in_process, min_plus, ccsd, model, out_of_core, traffic)
    main({section.__name__: section for section in sections}, {"contraction": on_gpu})
