"""The solver's kernels compile for processors other than this one."""

import re

import numpy as np
import pytest

from hpcflow.kernel.llvm.codegen import llvm_source
from hpcflow.kernel.llvm.cpu import Cpu, Processor
from hpcflow.program.driver.in_process import run_inline
from tests.qcd.fermions import twin
from tests.qcd.solvers.test_solve import check, point, solving


@pytest.mark.parametrize(
    ("processor", "vector_bytes", "fused"),
    [
        (Processor("x86_64-unknown-linux-gnu", "haswell"), 32, r"vfmadd\d+ps.*%ymm"),
        (Processor("x86_64-unknown-linux-gnu", "skylake-avx512"), 64, r"vfmadd\d+ps.*%zmm"),
        (Processor("aarch64-unknown-linux-gnu", "neoverse-n1"), 16, r"fmla\s+v\d+\.4s"),
    ],
    ids=["AVX2", "AVX-512", "NEON"],
)
def test_their_vector_width_solves_here_and_compiles_for_them(processor, vector_bytes, fused):
    assembly = []

    class Other(Cpu):
        def _compile(self, form, disjoint, cooperative):
            if form.name in ("bicgstab_first", "reliable_update", "read_links"):
                module = processor.optimise(llvm_source(form, processor.triple, processor.features, disjoint))
                assembly.append(processor.machine().emit_assembly(module))
            return super()._compile(form, disjoint, cooperative)

    device = Other()
    device.vector_bytes = vector_bytes
    links = twin.random_su3(np.random.default_rng(0), (4, 4, 4, 4, 4), spread=0.3)
    check(run_inline(solving(links=links), device), point((4, 4, 4, 4)), links=links)
    assert re.search(fused, "".join(assembly))
