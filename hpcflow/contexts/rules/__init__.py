"""Who runs what, and who gets which workers: plain data and functions that know nothing of Dask."""
