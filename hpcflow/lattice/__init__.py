"""The lattice algebra: formulas on whole fields, which are compiled and run on all blocks."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that checking a workflow imports no kernel.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
