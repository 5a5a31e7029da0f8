"""Shadow cells, and the schedule that reflects their owners' values into them."""

from hpcflow.halo.schedule import Schedule
from hpcflow.halo.shadow import Shadow
from hpcflow.halo.shadowed_fields import Shadowed, crop, pad, reduce_shadow, reflect

__all__ = ["Schedule", "Shadow", "Shadowed", "crop", "pad", "reduce_shadow", "reflect"]
