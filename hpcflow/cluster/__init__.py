"""Starting and reaching clusters: local, CUDA, standing, by address, from a batch queue, or on a launcher's ranks."""

import lazy_loader

# The public names are in __init__.pyi. Each loads on first use, so that a rank can find its role without Dask.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
