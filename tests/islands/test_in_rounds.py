"""Islands on an open link. One thread steps them all, so the order is the test's."""

import concurrent.futures
import contextlib
import threading

import jax.numpy as jnp
import numpy as np
import pytest
from island_runs import START, STEPS, TARGETS, before, diloco, expected, on_threads, step
from method_cases import as_flat, as_tree
from support import in_threads

import jaxdist
from jaxdist import codecs, links
from jaxdist.checkpoint.series import Series
from jaxdist.islands.server import Server


class Walker:
    """An island that adds `pace` on each step."""

    def __init__(self, method, link, pace, start=0.0, state=None, **options):
        self.island, self.pace = jaxdist.Island(method, link, timeout=60, **options), pace
        self.x = self.island.join(start, state=state)

    def walk(self, steps=1):
        for _ in range(steps):
            self.x = self.island.sync(self.x + self.pace)
        return self

    def pushed(self):
        """Waits until the server has what this island has sent."""
        run = self.island._run
        server = run._line.server
        while any(
            not flight.arrival.done() and run._token not in server._rounds[j].marks
            for j, flight in run.flights.items()
        ):
            concurrent.futures.wait([f.arrival for f in run.flights.values()], 0.001)
        return self

    def answered(self):
        concurrent.futures.wait([flight.arrival for flight in self.island._run.flights.values()])
        return self


@pytest.fixture
def walkers():
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            walker = Walker(*arguments, **options)
            stack.enter_context(walker.island)
            return walker

        yield make


def mean(**options):
    return jaxdist.local_sgd(**{"sync_every": 4, "overlap": 2, **options})


def test_the_fastest_calls_and_the_slow_answers_with_what_it_has(walkers):
    link = links.Threads(grace=60)
    fast, slow = walkers(mean(), link, 1), walkers(mean(), link, 10)
    slow.walk()
    fast.walk(4)
    assert slow.walk().island.step == 4
    center = (4 + 20) / 2
    assert fast.answered().walk().x == center + 1  # as soon as it is there
    assert slow.answered().walk().x == center + 10
    assert fast.island.center() == slow.island.center() == center
    assert fast.island.metrics()["islands"] == 2


def test_islands_that_keep_pace_follow_the_model_of_lockstep():
    in_step = threading.Barrier(2)

    def work(island):
        params, path = island.join(as_tree(START)), []
        while island.step < STEPS:
            in_step.wait(60)
            params = island.sync(step(params, TARGETS[island.step, island.index]))
            path.append(as_flat(params))
        in_step.wait(60)
        return [*path, as_flat(island.finish(params))]

    paths = on_threads(diloco(0), work, link=links.Threads(wait_for=2, grace=60))
    np.testing.assert_allclose(paths, expected(0), atol=1e-5)


def test_a_jump_answers_every_fragment_that_it_passes_over(walkers):
    link, method = (
        links.Threads(grace=60),
        mean(sync_every=8, overlap=8, fragments=2, split_leaves=True),
    )
    fast, slow = (walkers(method, link, pace, jnp.zeros(2)) for pace in (1, 10))
    fast.walk(8)
    assert slow.walk().island.step == 8
    assert slow.answered().walk().island.center().tolist() == [(8 + 10) / 2, (4 + 10) / 2]
    assert slow.island.metrics()["exchanges"] == 2


def test_a_delta_that_misses_its_round_joins_the_next(walkers):
    link = links.Threads(grace=0)
    fast, slow = walkers(mean(), link, 1), walkers(mean(), link, 10)
    fast.walk(4).answered()
    slow.walk().pushed()
    fast.walk(4).answered()
    assert slow.answered().walk().x == 4 + (10 + 4) / 2 + 10
    assert slow.island.step == 8 and slow.island.metrics()["exchanges"] == 1


def test_an_island_that_was_away_returns_to_the_center(walkers):
    link, method = links.Threads(grace=0), mean(overlap=0, codec=codecs.quantize(8))
    fast, away = walkers(method, link, 1), walkers(method, link, 1000)
    assert fast.walk(13).island.metrics()["islands"] == 1
    assert away.walk().x == fast.island.center() == pytest.approx(12)
    assert (away.island.step, away.island.index, away.island.metrics()["islands"]) == (12, 1, 2)


def test_all_leave_and_a_newcomer_carries_on(walkers):
    link = links.Threads()
    first = walkers(mean(), link, 1).walk(7)
    assert first.island.finish(first.x) == 7
    with pytest.warns(UserWarning, match="no members, at its step 7"):
        second = walkers(mean(), link, 2, start=-100.0)
    assert (second.x, second.island.step, second.island.index) == (7, 7, 1)
    assert second.walk(3).island.finish(second.x) == 13


def test_one_that_finishes_early_leaves_the_others_going(walkers):
    link = links.Threads(grace=60)
    early, other = walkers(mean(), link, 1), walkers(mean(), link, 3)
    early.walk(2)
    called = threading.Event()
    with (
        concurrent.futures.ThreadPoolExecutor() as pool,
        before(Server, "push", lambda *_: called.set()),
    ):
        finished = pool.submit(early.island.finish, early.x)
        assert called.wait(60)
        other.walk()
        assert finished.result() == (2 + 3) / 2
    assert other.walk(9).island.finish(other.x) == 2.5 + 27


def test_a_state_keeps_its_index_and_its_steps_unless_the_run_has_moved_on(walkers):
    link = links.Threads(grace=0)
    stays, dies = walkers(mean(overlap=0), link, 1), walkers(mean(overlap=0), link, 5).walk(2)
    saved = dies.x, dies.island.state()
    again = walkers(mean(overlap=0), link, 5, *saved)
    assert (again.x, again.island.step, again.island.index) == (10, 2, 1)
    with pytest.raises(RuntimeError, match="joined with the state of this one"):
        dies.walk()
    stays.walk(4)
    later = walkers(mean(overlap=0), link, 5, *saved)
    assert (later.x, later.island.step, later.island.index) == (4, 4, 1)
    founder = walkers(mean(overlap=0), links.Threads(), 5, *saved)
    assert founder.walk(2).island.center() == 20


def test_of_two_founders_with_one_state_one_is_refused(walkers):
    alone = walkers(mean(), links.Threads(), 1).walk(2)
    link, saved = links.Threads(wait_for=2), (alone.x, alone.island.state())
    with concurrent.futures.ThreadPoolExecutor() as pool:
        twins = [pool.submit(walkers, mean(), link, 1, *saved) for _ in range(2)]
        refused = next(concurrent.futures.as_completed(twins, 60))
        walkers(mean(), link, 1)
    assert "joined with the state of this one" in str(refused.exception())


def test_a_call_is_still_answered_after_parameters_were_refused(walkers):
    link = links.Threads(grace=60)
    fast, slow = walkers(mean(), link, 1), walkers(mean(), link, 10)
    slow.walk(), fast.walk(4)
    with pytest.raises(FloatingPointError):
        slow.island.sync(jnp.float32("nan"))
    assert slow.walk().island.metrics()["exchanges"] == 1


def test_a_last_save_that_fails_is_told(walkers, tmp_path):
    def fail(*_):
        raise OSError("No space left")

    link = links.Threads()
    link._server = Server(1, None, str(tmp_path))
    last = walkers(mean(), link, 1).walk(3)
    with before(Series, "write", fail), pytest.warns(UserWarning, match="run's end: No space"):
        assert last.island.finish(last.x) == 3


def test_a_diverged_island_is_clipped_and_put_back_at_the_center(walkers):
    link, method = links.Threads(grace=60), mean(codec=codecs.quantize(8))
    sound, wild = walkers(method, link, 1), walkers(method, link, 2)
    for pace in (2, 1e20):
        sound.walk(4 - sound.island.step % 4)
        wild.pace = pace
        wild.walk().answered().walk()
        sound.answered().walk()
    assert wild.x == sound.island.center() == pytest.approx(3 + (4 + 40) / 2)
    assert [x.island.metrics()["clipped"] for x in (sound, wild)] == [0, 1]
    assert wild.island.metrics()["residual_norm"] == 0


def test_elastic_averaging(walkers):
    link, method = links.Threads(), jaxdist.elastic_averaging(sync_every=2, beta=0.5)
    walker = walkers(method, link, 1).walk(2)
    assert walker.x == walker.island.center() == 1


def test_many_islands_of_any_speed_end_together_and_receive_what_they_send():
    link, method = links.Threads(wait_for=6, grace=60), mean(codec=codecs.quantize(4))

    def work(i):
        with jaxdist.Island(method, link) as island:
            params, target = island.join(jnp.zeros(2048)), np.float32(3 + i / 100)
            while island.step < 60:
                params = island.sync(params + 0.2 * (target - params))
            return island.finish(params), island.metrics()

    for center, metrics in in_threads(6, work):
        np.testing.assert_allclose(center, 3.025, atol=0.04)
        assert metrics["bytes_received"] <= 1.2 * metrics["bytes_sent"] and metrics["clipped"] == 0
