"""Pickled objects: accumulators with updates pending and residuals held, and rows."""

import pickle

import numpy as np
from archives import Case

import jaxdist
from jaxdist import codecs
from jaxdist.host import BasicGradientsAccumulator, EncodedGradientsAccumulator

ZEROS = {"bias": np.zeros(4, "f4"), "table": np.zeros((8, 4), "f4")}
CODECS = {
    "default": codecs.threshold(),
    "threshold": codecs.threshold(0.5, density=0.25),  # τ adapts, and full messages move a cursor
    "top_k": codecs.top_k(0.25),
    "quantize": codecs.quantize(4),
    "cast": codecs.cast("bfloat16"),
}


def pickle_case(build, use):
    return Case(
        lambda folder: (folder / "object.pickle").write_bytes(pickle.dumps(build())),
        lambda folder: use(pickle.loads((folder / "object.pickle").read_bytes())),
    )


def store_updates(accumulator, steps):
    for step in steps:
        accumulator.touch(step % 2)
        waves = {name: np.sin(step + np.arange(x.size, dtype="f4")) for name, x in ZEROS.items()}
        accumulator.store_update({name: waves[name].reshape(x.shape) for name, x in ZEROS.items()})


def take_pending(accumulator, slot):
    accumulator.touch(slot)
    return accumulator.apply_update(ZEROS)


def accumulator_case(kind, **options):
    def build():
        accumulator = kind(ZEROS, workers=2, **options)
        store_updates(accumulator, range(3))
        take_pending(accumulator, 0)  # so that the two workers have different sums pending
        store_updates(accumulator, range(3, 5))
        return accumulator

    def use(accumulator):
        assert type(accumulator) is kind
        pending = [take_pending(accumulator, slot) for slot in range(2)]
        store_updates(accumulator, range(5, 9))  # these carry the residuals
        return {"pending": pending, "later": take_pending(accumulator, 0)}

    return pickle_case(build, use)


OBJECT_CASES = {
    "accumulator-basic": accumulator_case(BasicGradientsAccumulator),
    **{
        f"accumulator-{name}": accumulator_case(EncodedGradientsAccumulator, codec=codec)
        for name, codec in CODECS.items()
    },
    "pickle-row_sparse": pickle_case(
        lambda: jaxdist.RowSparse([2, 0, 2, -1], np.arange(8, dtype="f4").reshape(4, 2), 5),
        lambda rows: {"indices": rows.indices, "rows": rows.rows, "dense": rows.to_dense()},
    ),
}
