"""Make any optax optimizer distributed."""

from jaxdist import checkpoint, codecs, host, links, staleness
from jaxdist.algorithms.accumulate import accumulate
from jaxdist.algorithms.delayed import delayed
from jaxdist.algorithms.elastic_averaging import elastic_averaging
from jaxdist.algorithms.gradient_sharing import gradient_sharing
from jaxdist.algorithms.hogwild import hogwild
from jaxdist.algorithms.local_optimizer import LocalOptimizerRule
from jaxdist.algorithms.local_sgd import diloco, local_sgd
from jaxdist.algorithms.skip_nonfinite import skip_nonfinite
from jaxdist.algorithms.synchronous import synchronous
from jaxdist.inspection import eval_params, metrics
from jaxdist.islands.island import Island
from jaxdist.lockstep.closing import flush
from jaxdist.lockstep.transformation import from_rule
from jaxdist.rule import Context, Rule
from jaxdist.sparse.gradients import sparse_value_and_grad
from jaxdist.sparse.lazy import lazy
from jaxdist.sparse.rows import RowSparse
from jaxdist.staleness import StalenessPolicy
from jaxdist.training.fit import fit
from jaxdist.training.protocol import CommunicationProtocol
from jaxdist.training.report import Result, StepRecord
from jaxdist.workers import Workers

__all__ = [
    "CommunicationProtocol",
    "Context",
    "Island",
    "LocalOptimizerRule",
    "Result",
    "RowSparse",
    "Rule",
    "StalenessPolicy",
    "StepRecord",
    "Workers",
    "accumulate",
    "checkpoint",
    "codecs",
    "delayed",
    "diloco",
    "elastic_averaging",
    "eval_params",
    "fit",
    "flush",
    "from_rule",
    "gradient_sharing",
    "hogwild",
    "host",
    "lazy",
    "links",
    "local_sgd",
    "metrics",
    "skip_nonfinite",
    "sparse_value_and_grad",
    "staleness",
    "synchronous",
]
