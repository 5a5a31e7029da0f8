"""Starting and reaching clusters: local, CUDA, standing, by address, or from a batch queue."""

from hpcflow.cluster.connecting import open_cluster
from hpcflow.cluster.description import Description, describe
from hpcflow.cluster.local import local_cluster

__all__ = ["Description", "describe", "local_cluster", "open_cluster"]
