"""The Wilson-type Dirac operators and their solvers."""

from hpcflow.qcd.dirac.action import POLICIES, Action
from hpcflow.qcd.dirac.apply import dslash, linear_operator
from hpcflow.qcd.dirac.solve import propagator

__all__ = ["POLICIES", "Action", "dslash", "linear_operator", "propagator"]
