"""Lattice QCD, stencil and tensor campaigns on Dask."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that commands which compute nothing start without Dask, NumPy or LLVM.
_HOMES = {"context": "contexts", "contract": "tensor", "HpcflowError": "errors", "local_cluster": "cluster"}
_PACKAGES = (
    "chem",
    "cluster",
    "contexts",
    "field",
    "halo",
    "kernel",
    "program",
    "qcd",
    "stats",
    "stencil",
    "tensor",
    "workflow",
)

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
