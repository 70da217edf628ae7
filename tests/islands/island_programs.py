"""Each process's program: `island_programs.py NAME ADDRESS RANK PROCESSES [ARGUMENT...]`."""

import json
import os
import pathlib
import re
import signal
import sys
import threading
import time

import jax
import jax.numpy as jnp
import network
import numpy as np
from island_runs import PERIOD, START, TARGETS, before, delays, diloco, step, train
from jax.sharding import PartitionSpec as P
from method_cases import as_flat, as_tree

import jaxdist
from jaxdist import codecs, links
from jaxdist.islands import processes


def overlaps():
    paths = []
    with delays(jax.process_index()) as fired:
        for overlap in (0, 1, PERIOD):
            with jaxdist.Island(diloco(overlap), links.Processes()) as island:
                paths.append(train(island, as_tree(START + jax.process_index())).tolist())
    return paths, sorted(fired)


def sharded():
    """The step sums over the island's processes, so its collectives run beside the link's."""
    link, paths = links.Processes(islands=2), []
    mesh = jax.make_mesh((len(link.devices),), ("model",), devices=link.devices)
    where = {"w": jax.NamedSharding(mesh, P(None, "model")), "b": jax.NamedSharding(mesh, P())}
    gathered = jax.jit(lambda tree: tree, out_shardings=where["b"])
    with delays(jax.process_index()):
        for overlap, offload in ((0, False), (1, False), (PERIOD, False), (1, True)):
            with jaxdist.Island(diloco(overlap), link, offload=offload) as island:
                params, path = island.join(placed(as_tree(START + link.index), where)), []
                for target in TARGETS[:, island.index]:
                    params = island.sync(step(params, target))
                    path.append(as_flat(gathered(params)))
                    if island.step == 6:
                        saved = gathered(jax.tree.map(jnp.copy, params)), island.state()
                paths.append(np.array([*path, as_flat(gathered(island.finish(params)))]).tolist())
    with jaxdist.Island(diloco(overlap), link, offload=offload) as island:
        params = island.join(jax.device_put(saved[0], where), state=saved[1])
        for target in TARGETS[6:, island.index]:
            params = island.sync(step(params, target))
        assert as_flat(gathered(island.finish(params))).tolist() == paths[-1][-1]
    try:
        everywhere = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("all",)), P())
        jaxdist.Island(diloco(0), link).join(placed(START, everywhere))
    except ValueError as error:
        return paths, traffic(link, mesh), str(error)


def placed(tree, where):
    def place(x, sharding):
        return jax.make_array_from_callback(x.shape, sharding, x.__getitem__)

    return jax.tree.map(place, tree, where)


def traffic(link, mesh):
    """For each codec: the cable's bytes and `bytes_sent` for each entry, and the center's error."""
    rngs, results = [np.random.default_rng(i) for i in range(2)], {}
    paces = [{name: rng.normal(size=(512, 512)).astype("f4") for name in "ab"} for rng in rngs]
    where = {"a": jax.NamedSharding(mesh, P("model")), "b": jax.NamedSharding(mesh, P())}
    pace, add = placed(paces[link.index], where), jax.jit(lambda x, y: jax.tree.map(jnp.add, x, y))
    for name, codec in {"none": None, "quantize": codecs.quantize(8)}.items():
        method = jaxdist.local_sgd(sync_every=2, overlap=1, codec=codec)
        with jaxdist.Island(method, link) as island:
            params = island.join(placed(jax.tree.map(np.zeros_like, paces[0]), where))
            start = network.bytes_received()
            for _ in range(21):
                params = island.sync(add(params, pace))
            center = np.asarray(island.finish(params)["b"])
        error = abs(center - 21 * (paces[0]["b"] + paces[1]["b"]) / 2).max()
        counts = network.bytes_received() - start, island.metrics()["bytes_sent"]
        results[name] = [*(count / (11 * 2 * 512**2) for count in counts), float(error)]
    return results


def resumable(folder, kill_at):
    link, method = links.Processes(), diloco(2, codec=codecs.quantize(4))
    path, state = f"{folder}/{link.index}.npz", None
    with jaxdist.Island(method, link) as island:
        params = as_tree(START)
        if os.path.exists(path):
            state = dict(np.load(path))
            params = {name: state.pop(name) for name in params}
        params = island.join(params, state=state)
        for target in TARGETS[island.step :, island.index]:
            params = island.sync(step(params, target))
            if island.step == 6 and kill_at:  # both fragments are in flight
                np.savez(path, **params, **island.state())
            if str(island.step) == kill_at and link.index == 1:
                os.kill(os.getpid(), signal.SIGKILL)
        return as_flat(island.finish(params)).tolist()


def manual(word):
    page = (pathlib.Path(__file__).parents[2] / "docs/islands.md").read_text()
    return next(
        text for text in re.findall(r"^```py\w*\n(.*?)^```", page, re.M | re.S) if word in text
    )


def saved_to_a_file():
    names, ends = {"link": links.Processes(), "method": diloco(2, codec=codecs.quantize(4))}, []
    exec(manual("def step"), names)
    for _ in range(2):
        exec(manual("msgpack"), names)
        ends.append([names["saved"] and int(names["saved"]["step"]), float(names["params"]["w"])])
    return ends


def saved_by_orbax():
    link, ends = links.Processes(islands=2), []
    mesh = jax.sharding.Mesh(link.devices, ("model",))
    where = {"w": jax.NamedSharding(mesh, P(None, "model")), "b": jax.NamedSharding(mesh, P())}
    names = {"jax": jax, "link": link, "folder": os.path.abspath(str(link.index)), "saved": None}
    params = placed(as_tree(START), where)
    for _ in range(2):
        with jaxdist.Island(diloco(2), link) as island:
            params = island.join(params, state=names["saved"])
            for target in TARGETS[island.step :, island.index]:
                params = island.sync(step(params, target))
                if island.step == 6:
                    names |= {"island": island, "params": params, "opt_state": params["b"]}
                    exec(manual("ocp"), names)
            center, params = island.finish(params), names["params"]
        ends.append([names["saved"] and int(names["saved"]["step"]), center["b"].tolist()])
    return ends


def late():
    def dawdle():
        time.sleep(40 * jax.process_index())

    with jaxdist.Island(jaxdist.local_sgd(sync_every=1), links.Processes()) as island:
        dawdle()
        params = island.join(0.0)
        dawdle()
        return float(island.sync(params + 1 + island.index))


def failures():
    """What each kind of failure raised here, and the seconds that it took."""
    rank, raised = jax.process_index(), {}

    def attempt(name, steps=4, size=2, fault=None, timeout=60):
        start = time.monotonic()
        try:
            method = jaxdist.local_sgd(sync_every=2)
            with jaxdist.Island(method, links.Processes()) as island:
                params = island.join(jnp.zeros(size))
                island._run.timeout, start = timeout, time.monotonic()
                with before(processes._Collectives, "gather", fault or (lambda *_: None)):
                    for _ in range(steps):
                        params = island.sync(params + 1 + rank)
                    island.finish(params)
        except BaseException as error:
            raised[name] = [f"{type(error).__name__}: {error}", time.monotonic() - start]

    def once(action):
        actions = iter([action] * rank)
        return lambda *_: next(actions, lambda: None)()

    signal.signal(signal.SIGINT, signal.default_int_handler)
    main = threading.main_thread().ident
    attempt("mismatch", size=2 + rank)
    attempt("finish", steps=3 + rank)
    attempt("error", fault=once(lambda: 1 / 0))
    attempt("interrupt", fault=once(lambda: signal.pthread_kill(main, signal.SIGINT)))
    attempt("silence", fault=once(lambda: time.sleep(3)), timeout=1 if rank == 0 else 60)
    if rank:
        print(json.dumps(raised), flush=True)
    attempt("death", fault=once(lambda: os._exit(0)))
    return raised


if __name__ == "__main__":
    name, address, rank, count, *arguments = sys.argv[1:]
    network.join_jax(address, int(rank), int(count))
    print(json.dumps(globals()[name](*arguments)), flush=True)
    if name == "failures":
        os._exit(0)  # JAX would wait for the dead one
