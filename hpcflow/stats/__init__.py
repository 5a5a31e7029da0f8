"""Statistics of Monte Carlo samples, which run along an array's first axis: means, masses, fits and derived values."""

# The store finds the classes inside a result by their names here, which is why Chain and Observable are imported.
from hpcflow.stats.chains import Chain as Chain
from hpcflow.stats.derived import derive
from hpcflow.stats.fitting.fits import fit
from hpcflow.stats.fitting.results import Fit, Plateau, SpectrumFit
from hpcflow.stats.masses import effective_mass
from hpcflow.stats.observables import Observable as Observable
from hpcflow.stats.resampling import Estimate, bootstrap, jackknife, mean
from hpcflow.stats.samples import Samples
from hpcflow.stats.variational import Gevp, gevp

__all__ = [
    "Estimate",
    "Fit",
    "Gevp",
    "Plateau",
    "Samples",
    "SpectrumFit",
    "bootstrap",
    "derive",
    "effective_mass",
    "fit",
    "gevp",
    "jackknife",
    "mean",
]
