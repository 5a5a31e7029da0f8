"""Lattice QCD: gauge fields, quark propagators and hadron correlators, in Chroma's conventions.

Names are loaded on first use, so that checking a workflow imports no kernel.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hpcflow.qcd.correlators import meson, nucleon
    from hpcflow.qcd.dirac import Action, dslash, linear_operator, propagator
    from hpcflow.qcd.fields import Gauge, Propagator, Source
    from hpcflow.qcd.files.reading import load
    from hpcflow.qcd.files.writing import save
    from hpcflow.qcd.generation import generate
    from hpcflow.qcd.link_smearing import ape, stout
    from hpcflow.qcd.plaquettes import Plaquette, plaquette
    from hpcflow.qcd.quark_smearing import smear
    from hpcflow.qcd.sources import source

__all__ = [
    "Action",
    "Gauge",
    "Plaquette",
    "Propagator",
    "Source",
    "ape",
    "dslash",
    "generate",
    "linear_operator",
    "load",
    "meson",
    "nucleon",
    "plaquette",
    "propagator",
    "save",
    "smear",
    "source",
    "stout",
]

_MODULES = {
    "correlators": ("meson", "nucleon"),
    "dirac": ("Action", "dslash", "linear_operator", "propagator"),
    "fields": ("Gauge", "Propagator", "Source"),
    "files.reading": ("load",),
    "files.writing": ("save",),
    "generation": ("generate",),
    "link_smearing": ("ape", "stout"),
    "plaquettes": ("Plaquette", "plaquette"),
    "quark_smearing": ("smear",),
    "sources": ("source",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
