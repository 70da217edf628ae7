"""All of optax around each method: `fit` gives what one worker would get, or says why not."""

import re
import zlib

import jax
import numpy as np
import optax
import pytest
from one_worker import (
    BATCHES,
    EVERY_STEP,
    METHODS,
    PERIODIC,
    START,
    STEPS,
    assert_alike,
    evaluated,
    extras_for,
    loss,
    trained,
)
from optax_catalogue import INNER, LINKS, WRAPPERS, make
from support import sampled

import jaxdist

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
REFUSALS = "has changed its update of leaf|that the model lacks|have parted"


def outcome(run):
    try:
        with jax.numpy_rank_promotion("allow"):
            return run()
    except (TypeError, ValueError, AttributeError, FloatingPointError) as error:
        return error


def fitted(tx):
    return jaxdist.fit(loss, START, tx, lambda *_: BATCHES, steps=STEPS, workers=2)


def assert_right_or_refused(around, key):
    method, model = METHODS[key]
    got = outcome(lambda: fitted(around(method(INNER))))
    if isinstance(got, ValueError) and re.search(REFUSALS, str(got)):
        assert key in PERIODIC, got  # nothing can part from a center where there is none
        return
    alone = around(model(INNER))
    extras = outcome(lambda: extras_for(alone))
    if extras not in ((), ("value",)):  # it needs more than a gradient and a loss
        assert isinstance(got, Exception), key
        return
    wanted = outcome(lambda: evaluated(*trained(alone, extras)))
    if not isinstance(got, Exception):
        assert_alike(got.params, wanted, key)
    elif not (isinstance(got, FloatingPointError) and np.isnan(wanted["w"]).any()):
        raise got


@pytest.mark.parametrize("key", sampled(METHODS, "diloco"))
@pytest.mark.parametrize("name", sampled(WRAPPERS, "MultiSteps", "schedule_free"))
def test_a_wrapper(name, key):
    assert_right_or_refused(lambda tx: make(name, tx), key)


def draws_numbers(name):
    state = outcome(lambda: jax.eval_shape(make(name).init, START))
    dtypes = [getattr(leaf, "dtype", float) for leaf in jax.tree.leaves(state)]
    return any(jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key) for dtype in dtypes)


@pytest.mark.parametrize("key", sampled(METHODS, "synchronous"))
def test_noise_after_a_method_is_refused(key):
    with pytest.raises(ValueError, match=REFUSALS):
        fitted(optax.chain(METHODS[key][0](INNER), make("add_noise")))


@pytest.mark.parametrize("name", sampled(LINKS, "ema"))
def test_a_link_before_and_after(name):
    """A method cannot tell one link from another, so the links take the methods in turn."""
    if draws_numbers(name):
        pytest.skip("Each worker has keys of its own, so they are not identical.")
    link, turn = make(name), zlib.crc32(name.encode())
    assert_right_or_refused(lambda tx: optax.chain(link, tx), [*METHODS][turn % len(METHODS)])
    for kind in (PERIODIC, EVERY_STEP):
        assert_right_or_refused(lambda tx: optax.chain(tx, link), [*kind][turn % len(kind)])
