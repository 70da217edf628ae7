"""All of optax inside each method: two identical workers act as one does, or are refused."""

import functools

import jax
import optax
import pytest
from one_worker import METHODS, START, assert_alike, extras_for, trained
from optax_catalogue import LINKS, MAKERS, WRAPPERS, make
from support import sampled, stack

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
WHOLE = ("scale_by_cocob", "scale_by_madgrad")  # which say where the weights are to be
REFUSALS = {"monitor": "gained or lost leaf"}


@pytest.fixture(autouse=True)
def _as_optax_expects():
    with jax.numpy_rank_promotion("allow"):
        yield


def test_the_catalogue_finds_optimizers_links_and_wrappers():
    assert {"adam", "dog", "muon", "nadam", "scale_by_factored_rms", "zero_nans"} < set(LINKS)
    assert {"MultiSteps", "lookahead", "partition", "sam", "schedule_free"} < set(WRAPPERS)
    assert len(MAKERS) >= 130


def on_two_workers(tx, extras):
    def mapped(fn):
        def run(*args):
            in_axes = (0, 0, None)[: len(args)]  # both get the same batch
            return jax.vmap(fn, in_axes, axis_name="workers")(*args)

        return run

    return trained(tx, extras, mapped, stack(START, 2))[0]


@pytest.mark.parametrize("name", sampled(MAKERS, "adamw", "schedule_free"))
def test_inside_each_method(name):
    inner = make(name)
    if name.startswith("scale_by") and name not in WHOLE:
        # Alone it would leap uphill, which magnifies rounding.
        inner = optax.chain(inner, optax.scale(-0.1))
    extras = extras_for(inner)
    wanted = functools.cache(lambda model: trained(model(inner), extras)[0])
    for key, (method, model) in METHODS.items():
        if extras is None:  # plain optax cannot step these weights with it either
            with pytest.raises((AttributeError, TypeError, ValueError)):
                on_two_workers(method(inner), ())
        elif name in REFUSALS:
            with pytest.raises(ValueError, match=REFUSALS[name]):
                on_two_workers(method(inner), extras)
        else:
            assert_alike(on_two_workers(method(inner), extras), wanted(model), key)
