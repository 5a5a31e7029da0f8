from .connecting import open_cluster as open_cluster
from .description import Description as Description
from .description import describe as describe
from .local import local_cluster as local_cluster
