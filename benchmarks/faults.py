"""Training on Ray while a worker is killed every ten seconds."""

import time

import jax
import network
from timing import print_table

import jaxdist
from jaxdist.demo import methods, model, text
from jaxdist.demo.straggler import paced

WORKERS, SECONDS, PERIOD = 4, 40, 10


class Enough(Exception):
    pass


def throughput(ray, corpus, pace, kills):
    """Batches a second, from when all workers have had time to start."""
    marks, killed = [], []

    def watch(record):
        if record.step < 100:
            return
        marks.append((record.step, time.perf_counter()))
        elapsed = marks[-1][1] - marks[0][1]
        if elapsed > SECONDS:
            raise Enough
        if kills and elapsed >= PERIOD * len(killed):
            victim = f"worker-{len(killed) % WORKERS}-"
            killed.append(max((n for n in ray.util.list_named_actors() if victim in n), key=len))
            ray.kill(ray.get_actor(killed[-1]))

    data = paced(jaxdist.data.batch_source(corpus.train, WORKERS, 64, 0), 1, pace)
    params, options = (
        model.init(jax.random.key(0), corpus.symbols),
        {"protocol": "parameter_server", "engine": "ray"},
    )
    try:
        jaxdist.fit(
            model.loss,
            params,
            methods.adam(10**6),
            data,
            steps=10**6,
            workers=WORKERS,
            callback=watch,
            **options,
        )
    except Enough:
        assert len(killed) == kills * SECONDS // PERIOD
    return WORKERS * (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])


def main():
    corpus, rows = text.Corpus.of(text.read_text(None)), []
    with network.local_ray(cpus=2) as ray:
        for name, pace in {
            "Steps paced to 50 ms": 0.05,
            "Flat out, on two shared cores": 0,
        }.items():
            calm, stormy = (throughput(ray, corpus, pace, kills) for kills in (False, True))
            rows.append([name, f"{calm:.0f}", f"{stormy:.0f}", f"{stormy / calm:.0%}"])
    print_table("faults", ["Batches a second", "No faults", "With kills", "Kept"], rows)


if __name__ == "__main__":
    main()
