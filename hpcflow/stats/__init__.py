"""Statistics of Monte Carlo samples, which run along an array's first axis: means, effective masses and fits."""

from hpcflow.stats.fits import Fit, fit
from hpcflow.stats.masses import effective_mass
from hpcflow.stats.resampling import Estimate, jackknife, mean

__all__ = ["Estimate", "Fit", "effective_mass", "fit", "jackknife", "mean"]
