"""The scheduling rules: which task runs where, and which context gets which workers. They know nothing of Dask.

`state/` holds the data, `dispatch/` sends tasks to workers, `resizing/` is the hypervisor, and `policies/` has the
choices that a context's settings name. `decision_round.py` calls them in turn.
"""
