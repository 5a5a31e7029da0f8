"""Users' own stencils, stepped through time."""

from hpcflow.stencil.evolution import Stencil, evolve, stencil
from hpcflow.stencil.frontend.terms import Term, laplace, ricker

__all__ = ["Stencil", "Term", "evolve", "laplace", "ricker", "stencil"]
