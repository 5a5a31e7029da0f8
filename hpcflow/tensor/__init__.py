"""Tensor contraction in any semiring, by SUMMA and 2.5D plans, and equations in index notation."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that a contraction does not wait for pydantic.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
