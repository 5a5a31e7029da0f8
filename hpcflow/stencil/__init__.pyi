from .evolution import Stencil as Stencil
from .evolution import evolve as evolve
from .evolution import stencil as stencil
from .frontend.terms import Term as Term
from .frontend.terms import laplace as laplace
from .frontend.terms import ricker as ricker
