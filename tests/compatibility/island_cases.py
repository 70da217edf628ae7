"""What an island stores beside its user's checkpoint, and what an open link's server stores."""

import warnings

import jax
import numpy as np
from archives import Case
from stored_runs import START, loss

import jaxdist
from jaxdist import codecs, links
from jaxdist.islands.server import Server

CUT, END = 6, 15


def method(overlap):
    return jaxdist.diloco(sync_every=4, overlap=overlap, fragments=2, codec=codecs.quantize(4))


def train(island, params, until):
    while island.step < until:
        grads = jax.grad(loss)(params, np.array([island.step % 8]))
        params = island.sync(jax.tree.map(lambda x, g: x - 0.1 * g, params, grads))
    return params


def finish(island, params):
    center = island.finish(train(island, params, END))
    return {"center": center, "index": island.index, "exchanges": island.metrics()["exchanges"]}


def state_case(lockstep):
    """On an open link an overlap would make the result depend on timing."""

    def island():
        return jaxdist.Island(method(3 * lockstep), links.Threads(lockstep=lockstep))

    def store(folder):
        with island() as one:
            np.savez(folder / "params.npz", **train(one, one.join(START), CUT))
            np.savez(folder / "state.npz", **one.state())

    def resume(folder):
        params, state = (dict(np.load(folder / f"{name}.npz")) for name in ("params", "state"))
        with island() as one:
            return finish(one, one.join(params, state=state))

    return Case(store, resume)


def served_from(folder):
    """The server of `links.Ray`, without Ray."""
    link = links.Threads()
    link._server = Server(1, None, str(folder))
    return jaxdist.Island(method(0), link)


def store_server(folder):
    with served_from(folder) as island:
        island.finish(train(island, island.join(START), CUT))


def resume_server(folder):
    with served_from(folder) as island, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This island has entered a run that has no members")
        return finish(island, island.join(START))


ISLAND_CASES = {
    "island-lockstep": state_case(lockstep=True),
    "island-open": state_case(lockstep=False),
    "save-island_server": Case(store_server, resume_server),
}
