"""Tensor contraction in any semiring, by SUMMA and 2.5D plans, and equations in index notation."""

from hpcflow.tensor.api import contract, contraction, plan
from hpcflow.tensor.equation_systems.solving import equations
from hpcflow.tensor.execution.plans import Plan
from hpcflow.tensor.planning.calibration import Machine, Rates, calibrate
from hpcflow.tensor.planning.cost_model import Level
from hpcflow.tensor.semiring import Semiring

__all__ = ["Level", "Machine", "Plan", "Rates", "Semiring", "calibrate", "contract", "contraction", "equations", "plan"]
