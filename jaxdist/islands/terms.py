"""What the islands of a run must agree on, and which methods they can run."""

import dataclasses
import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.extend import core

from jaxdist import exchange
from jaxdist.base import trees
from jaxdist.base.trees import Tree
from jaxdist.codecs.base import Codec
from jaxdist.codecs.low_rank import PowerSGD
from jaxdist.lockstep.transformation import Lockstep, driver_of
from jaxdist.rule import Context, Rule

Terms: TypeAlias = dict[str, str]

TRACED = _CONSTANTS, _PROGRAM = "the set of numbers in the method", "the digest of its arithmetic"
FROZEN = "the mark of the frozen leaves"  # a difference is only worth a warning
_FIELDS = ("sync_every", "overlap", "fragments", "split_leaves")


def rule_and_codec(method: optax.GradientTransformation) -> tuple[Rule, Codec | None]:
    driver = driver_of(method) if hasattr(method, "update") else None
    if not isinstance(driver, Lockstep):
        raise TypeError(
            "method must be one of jaxdist's periodic methods, with nothing around it, such as "
            "jaxdist.diloco(sync_every=30). Make one of a Rule with from_rule."
        )
    rule, codec = driver.rule, driver.codec
    if rule.sync_every is None:
        raise ValueError(
            f"{rule.name} exchanges inside every step, which an Island leaves alone. Use "
            "local_sgd, diloco or elastic_averaging, or put it in a step under Workers.map."
        )
    if rule.warmup_steps:
        raise ValueError(
            f"warmup_steps={rule.warmup_steps} shares gradients, which an Island never sees. Leave "
            "it out."
        )
    if rule.takes_steps:
        raise ValueError(
            f"{rule.name} has an inner optimizer or a step of its own, which an Island would never "
            "run. Leave inner out, and keep the optimizer in your step."
        )
    if isinstance(codec, PowerSGD):
        raise ValueError(
            "power_sgd needs two sums in a row, which an Island's link does not make. Use another "
            "codec, such as codecs.quantize(4)."
        )
    return rule, codec


@dataclasses.dataclass
class Plan:
    """A method, the shapes of the model that it runs on, and a mark of its frozen leaves."""

    rule: Rule
    codec: Codec | None
    like: Tree
    frozen: int | None = None

    def __post_init__(self) -> None:
        self._texts: dict[int, str] = {}
        self._digests: dict[int, str] = {}

    def terms(self) -> Terms:
        codec = self.codec and getattr(self.codec, "codec", self.codec)
        if codec is not None and type(codec).__repr__ is object.__repr__:
            codec = f"{type(codec).__name__}({vars(codec)})"
        leaves = {trees.spell(path): x for path, x in trees.by_path(self.like).items()}
        # A learning rate hides in a closure, but shows in the traced program.
        numbers = re.findall(r"dense<(-?\d[-+.\deE]*)> : tensor<f\d+>", self._text(2))
        return {
            **{f"leaf {name}": f"{x.dtype}{list(x.shape)}" for name, x in leaves.items()},
            "the order of the leaves": hashlib.sha256(str(list(leaves)).encode()).hexdigest()[:8],
            "the method": self.rule.name,
            **{name: str(getattr(self.rule, name)) for name in _FIELDS},
            "the codec": re.sub(r" at 0x\w+", "", str(codec)),
            _CONSTANTS: ", ".join(f"{x:g}" for x in sorted(set(map(float, numbers)) - {0, 1})),
            _PROGRAM: self._digests[2],
            **({} if self.frozen is None else {FROZEN: str(self.frozen)}),
        }

    def same_as(self, workers: int) -> int:
        """A number of workers that the rule treats like this one, so as not to compile again."""
        text = self._text(workers)
        return next(count for count, other in list(self._texts.items()) if other == text)

    def _text(self, workers: int) -> str:
        def rehearse(params: Tree, count: jax.Array) -> Tree:
            rule, center, zeros = self.rule, trees.widen(params), trees.wide_zeros(params)
            context = Context(count, count, workers, round=count)
            message, _ = exchange.offer(rule, None, params, zeros, center, None, context)
            total, own = exchange.absorb(rule, center, None, message, None, context)
            shared, early = rule.init_shared(center), count > 0
            closed = exchange.close(rule, center, shared, total, count, context, early=early)
            return message, closed, exchange.adopt(rule, params, zeros, own, center, context)

        if workers not in self._texts:
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                traced = jax.jit(rehearse).trace(self.like, jax.ShapeDtypeStruct((), jnp.int32))
                steps = str(list(_operations(traced.jaxpr.jaxpr)))
                self._digests[workers] = hashlib.sha256(steps.encode()).hexdigest()[:8]
                self._texts[workers] = traced.lower(lowering_platforms=("cpu",)).as_text()
        return self._texts[workers]


def _operations(jaxpr: core.Jaxpr) -> Iterator[tuple[str, list[str]]]:
    """Unlike the program's text, these do not depend on what JAX had cached."""
    for equation in jaxpr.eqns:
        literals = (x.val for x in equation.invars if isinstance(x, core.Literal))
        yield equation.primitive.name, [str(np.asarray(value)) for value in literals]
        for inner in core.jaxprs_in_params(equation.params):
            yield from _operations(inner)


def check_same(own: Mapping[str, str], other: Mapping[str, str], whose: str) -> None:
    for name in (*(name for name in other if name not in own), *own):
        if own.get(name) != other.get(name) and name != FROZEN:
            raise ValueError(
                f"This island cannot train with {whose}: {name} is {own.get(name, 'missing')} "
                f"here but {other.get(name, 'missing')} there. Give every island the same model, "
                "method and codec."
            )


def check_weights(rule: Rule, weights: Iterable[float]) -> None:
    if rule.meets and len(distinct := sorted(set(weights))) > 1:
        raise ValueError(
            f"{rule.name} overrides meet, so it takes no mean that could be weighted, but the "
            f"islands have the weights {distinct}. Give all the same weight."
        )


def digest(arrays: Iterable[np.ndarray]) -> str:
    hashed = hashlib.sha256()
    for array in arrays:
        hashed.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()
