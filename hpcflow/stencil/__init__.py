"""Users' own stencils, stepped through time."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that a worker imports only what steps its blocks.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
