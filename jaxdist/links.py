"""The ways from one `Island` to the others."""

from jaxdist.islands.on_ray import Ray
from jaxdist.islands.processes import Processes
from jaxdist.islands.served import Threads

__all__ = ["Processes", "Ray", "Threads"]
