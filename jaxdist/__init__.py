"""Make any optax optimizer distributed."""

from jaxdist import codecs
from jaxdist.algorithms.accumulate import accumulate
from jaxdist.algorithms.elastic_averaging import elastic_averaging
from jaxdist.algorithms.gradient_sharing import gradient_sharing
from jaxdist.algorithms.hogwild import hogwild
from jaxdist.algorithms.local_optimizer import LocalOptimizerRule
from jaxdist.algorithms.local_sgd import diloco, local_sgd
from jaxdist.algorithms.skip_nonfinite import skip_nonfinite
from jaxdist.algorithms.synchronous import synchronous
from jaxdist.inspection import eval_params, metrics
from jaxdist.lockstep import from_rule
from jaxdist.rule import Context, Rule
from jaxdist.sparse.gradients import sparse_value_and_grad
from jaxdist.sparse.lazy import lazy
from jaxdist.sparse.rows import RowSparse
from jaxdist.training.fit import fit
from jaxdist.training.report import Result, StepRecord
from jaxdist.workers import Workers

__all__ = [
    "Context",
    "LocalOptimizerRule",
    "Result",
    "RowSparse",
    "Rule",
    "StepRecord",
    "Workers",
    "accumulate",
    "codecs",
    "diloco",
    "elastic_averaging",
    "eval_params",
    "fit",
    "from_rule",
    "gradient_sharing",
    "hogwild",
    "lazy",
    "local_sgd",
    "metrics",
    "skip_nonfinite",
    "sparse_value_and_grad",
    "synchronous",
]
