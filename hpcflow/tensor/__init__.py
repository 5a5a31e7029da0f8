"""Tensor contraction in any semiring, by SUMMA and 2.5D plans, and equations in index notation."""

from hpcflow.tensor.api import contract, contraction, plan
from hpcflow.tensor.levels import Level
from hpcflow.tensor.machine import Machine, Rates, calibrate
from hpcflow.tensor.plans import Plan
from hpcflow.tensor.semiring import Semiring
from hpcflow.tensor.solving import equations

__all__ = ["Level", "Machine", "Plan", "Rates", "Semiring", "calibrate", "contract", "contraction", "equations", "plan"]
