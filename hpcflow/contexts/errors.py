"""What can go wrong with a context or a gang."""

from hpcflow.errors import HpcflowError, InputError


class ContextError(InputError):
    """A request that the contexts refuse."""


class PolicyError(HpcflowError):
    """A user's scheduling policy raised, or gave an answer that cannot be used."""


class GangAborted(HpcflowError):
    """Another member of the gang failed or was cancelled."""


class WorkerLost(HpcflowError):
    """A worker that a gang needs has died, retired or stayed paused."""


class WorkersOccupied(HpcflowError):
    """A gang that has not started would wait behind long tasks, and should be placed again."""


class ClusterLost(HpcflowError):
    """The work cannot go on: no worker can come for it, or the scheduler has gone."""
