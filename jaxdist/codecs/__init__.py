"""Message formats that shrink what workers send. All run with error feedback."""

from jaxdist.codecs.base import Codec
from jaxdist.codecs.casting import cast
from jaxdist.codecs.largest import top_k
from jaxdist.codecs.low_rank import power_sgd
from jaxdist.codecs.quanta import threshold
from jaxdist.codecs.rounding import quantize

__all__ = ["Codec", "cast", "power_sgd", "quantize", "threshold", "top_k"]
