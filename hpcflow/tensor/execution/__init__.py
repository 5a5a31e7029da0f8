"""Carrying out a contraction's plan: as a program, or as a lazy Dask array."""
