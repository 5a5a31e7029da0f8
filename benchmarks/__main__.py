"""Every speed benchmark, in one table."""

import sys

from benchmarks.harness import run_each, show

rows, broken = run_each(["lattice", "spectroscopy", "stencil", "tensor", "contexts", "workflow"])
show(rows)
sys.exit(f"these benchmarks broke: {', '.join(broken)}" if broken else 0)
