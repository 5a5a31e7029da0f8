"""The Contexts page in Dask's dashboard, and the contexts' counters on its Prometheus endpoint."""

from hpcflow.dashboard.page import mount

__all__ = ["mount"]
