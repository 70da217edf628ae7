"""Message formats that shrink what workers send. All run with error feedback."""

from jaxdist.codecs.base import Codec
from jaxdist.codecs.casting import cast
from jaxdist.codecs.largest import top_k
from jaxdist.codecs.low_rank import power_sgd
from jaxdist.codecs.magnitudes import signs
from jaxdist.codecs.quanta import threshold
from jaxdist.codecs.rounding import quantize
from jaxdist.codecs.tiles import tile_top_k

__all__ = ["Codec", "cast", "power_sgd", "quantize", "signs", "threshold", "tile_top_k", "top_k"]
