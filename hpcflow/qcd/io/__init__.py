"""Files of gauge fields and of propagators. Reading a header needs neither Dask nor LLVM."""
