"""Shadow cells, and the schedule that reflects their owners' values into them."""

from hpcflow.halo.fields import Shadowed, crop, pad, reduce_shadow, reflect
from hpcflow.halo.schedule import Schedule
from hpcflow.halo.shadow import Shadow

__all__ = ["Schedule", "Shadow", "Shadowed", "crop", "pad", "reduce_shadow", "reflect"]
