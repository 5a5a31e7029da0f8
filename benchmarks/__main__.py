"""Every speed benchmark: the targets in one table, and then each op beside its peer."""

import subprocess
import sys

from benchmarks.harness import run_each, show

QCD = ["lattice", "gauge", "lattice_ops", "spectroscopy"]
rows, broken = run_each([*QCD, "stencil", "tensor", "programs", "hosts", "wide_gang", "contexts", "workflow"])
show(rows)
if subprocess.run([sys.executable, "-m", "benchmarks.ops"]).returncode:
    broken.append("ops")
sys.exit(f"these benchmarks broke: {', '.join(broken)}" if broken else 0)
