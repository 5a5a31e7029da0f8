from . import chem as chem
from . import cluster as cluster
from . import contexts as contexts
from . import field as field
from . import halo as halo
from . import kernel as kernel
from . import lattice as lattice
from . import program as program
from . import qcd as qcd
from . import stats as stats
from . import stencil as stencil
from . import tensor as tensor
from . import workflow as workflow
from .cluster import local_cluster as local_cluster
from .contexts import context as context
from .errors import HpcflowError as HpcflowError
from .tensor import contract as contract

__version__: str
