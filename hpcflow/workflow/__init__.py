"""Workflows: check one, plan it, run it and report on it, from a file or from a mapping."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use: a worker needs few, and `status` no planner.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
