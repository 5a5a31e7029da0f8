"""Gauge files: ILDG, SciDAC, MILC and NERSC. Reading a header needs neither Dask nor LLVM."""
