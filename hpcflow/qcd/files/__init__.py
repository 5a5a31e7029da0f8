"""Gauge files: ILDG, SciDAC, MILC and NERSC. Reading a header needs neither Dask nor LLVM."""

from hpcflow.qcd.files.headers import read_header
from hpcflow.qcd.files.layout import Layout

__all__ = ["Layout", "read_header"]
