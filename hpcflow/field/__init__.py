"""Arrays cut into blocks."""

from hpcflow.field.distribution import Distribution, Region
from hpcflow.field.field import Field

__all__ = ["Distribution", "Field", "Region"]
