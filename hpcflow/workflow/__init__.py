"""Workflows: check one, plan it, run it and report on it, from a file or from a mapping.

The folders are the stages, and each imports only from those before it:

- parse/ reads the file into params, axes, steps and outputs;
- records/ has the forms in which results and a run's summary are stored;
- plan/ expands the sweep into nodes, gives each its key, and finds those that the store lacks;
- output/ writes stored results as files, and as the report;
- execute/ runs the nodes on a cluster, and then has the outputs written.
"""

import lazy_loader

# The public names are in __init__.pyi. They load on first use, so that workers and `status` import only what they need.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
