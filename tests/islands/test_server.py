"""The server of an open run, driven by hand on a clock of the test's own."""

import functools
import itertools
import random

import jax
import numpy as np
import optax
import pytest
from method_cases import nesterov
from support import sampled

import jaxdist
from jaxdist import codecs
from jaxdist.codecs import wire
from jaxdist.islands import terms
from jaxdist.islands.protocol import Absent, Entry, Push
from jaxdist.islands.server import Server

SIZE, PERIOD = 6, 10
MEAN = jaxdist.local_sgd(sync_every=PERIOD)
encode, decode = (jax.jit(fn, static_argnums=0) for fn in (wire.encode, wire.decode))


class Run:
    def __init__(self, method=MEAN, grace=1.0, folder=None, name="", size=SIZE):
        self.now, self._tokens = 0.0, itertools.count()
        self.plan = terms.Plan(*terms.rule_and_codec(method), jax.ShapeDtypeStruct((size,), "f4"))
        self.server = Server(1, grace, folder, name, clock=lambda: self.now)

    def join(self, weight=1.0, **options):
        return Client(self, str(next(self._tokens)), weight, **options)

    def round(self, position, clients, deltas, wait=0.0):
        for client, delta in zip(clients, deltas, strict=True):
            client.push(position, delta)
        self.now += wait
        return [client.fetch() for client in clients]

    @property
    def center(self):
        return self.server._centers[0].leaves()[0]


class Client:
    def __init__(self, run, token, weight, **options):
        self.server, self.token, self.codec, self.sequence = run.server, token, run.plan.codec, 0
        entry = Entry(token, run.plan, run.plan.terms(), {}, weight, "", **options)
        self.welcome = run.server.join(entry, [[np.zeros(run.plan.like.shape, "f4")]])
        self.version, _, (self.center,) = self.welcome.centers[0]

    def push(self, position, delta):
        arrays = [np.broadcast_to(np.float32(delta), self.center.shape)]
        if self.codec:
            fresh = wire.init(self.codec, arrays[0])
            arrays = [np.asarray(encode(self.codec, arrays[0], fresh, jax.random.key(0))[0])[None]]
        self.sequence += 1
        self.last = Push(self.token, 0, self.sequence, position, arrays)
        self.server.push(self.last)

    def fetch(self):
        answer = self.server.answer(self.token, 0, self.version)
        self.version, changes, leaves = answer.update
        self.center = self.center if leaves is None else leaves[0]
        for (words,) in changes:
            self.center = self.center + np.asarray(decode(self.codec, words[0], self.center))
        return answer


def test_a_story_follows_the_numpy_model():
    run, outer, center = Run(jaxdist.diloco(sync_every=PERIOD)), nesterov(), np.zeros(SIZE)
    d = np.random.default_rng(0).normal(size=(12, SIZE)).astype("f4")
    a, b, c = run.join(), run.join(3.0), run.join()

    def expect(change, *clients):
        nonlocal center
        center = center + change
        for client in clients:
            np.testing.assert_allclose(client.center, center, atol=1e-5)

    run.round(10, [a, b, c], d[:3])
    expect(outer((d[0] + 3 * d[1] + d[2]) / 5), a, b, c)

    run.round(20, [a, b], d[3:5], wait=1)  # c misses it
    expect(outer((d[3] + 3 * d[4]) / 4), a, b)
    c.push(20, d[5])
    late = run.join()
    expect(0, late)
    run.server.leave(b.token)
    run.round(30, [a, late], d[6:8])
    assert c.fetch().position == 30
    expect(outer((d[5] + d[6] + d[7]) / 3), a, c, late)

    run.round(34, [late, a, c], d[8:11])  # a closing round has no momentum
    expect(-d[8:11].mean(0), a, c, late)
    run.round(40, [a], d[11:], wait=1)
    expect(outer(d[11]), a)
    assert run.server.books == {"applied": 12, "clipped": 0, "dropped": 0}
    assert [client.welcome.island for client in (a, b, c, late)] == [0, 1, 2, 3]


def test_three_misses_in_a_row_end_a_membership():
    run = Run()
    a, b = run.join(), run.join()
    for position in (10, 20):
        run.round(position, [a], [1], wait=1)
    run.round(30, [b, a], [1, 1])
    for position in (40, 50, 60):
        assert b.token in run.server.news.members
        run.round(position, [a], [1], wait=1)
    run.round(70, [a], [1])  # with no wait
    with pytest.raises(Absent):
        b.push(70, 100)
    assert (run.center == -7).all() and run.server.books["dropped"] == 1


def test_a_late_push_does_not_wait_for_ever_on_a_dead_caller():
    run = Run()
    a, b = run.join(), run.join()
    for position in (10, 20):
        run.round(position, [a], [1], wait=2)
    run.round(20, [b], [1], wait=1.5 * 2 + 1)
    assert (b.center == -3).all()


def test_the_default_grace_follows_the_members_delays():
    run = Run(grace=None)
    fast, slow = run.join(), run.join()

    def is_waited_for(position, delay):
        version = run.server._centers[0].version
        fast.push(position, 1)
        run.now += delay
        run.server.leave(run.join().token)  # anything that looks at the clock
        waited = run.server._centers[0].version == version
        slow.push(position, 1)
        if not waited:
            fast.fetch()
            fast.push(position + 5, 1)
        fast.fetch(), slow.fetch()
        return waited

    delays = [9, *[0.2] * 8, 0.45, 5, 5, 5, 5]  # compiling, steady, and then ever so slow
    waited = [is_waited_for(10 * (i + 1), delay) for i, delay in enumerate(delays)]
    assert waited == [True] * 10 + [False] * 3 + [True]


@pytest.mark.parametrize("codec", [None, codecs.quantize(4)])
def test_a_bad_push_changes_nothing(codec):
    run = Run(jaxdist.local_sgd(sync_every=PERIOD, codec=codec))
    a, b = run.join(), run.join()
    a.push(10, 1)
    news, (good,) = run.server.news, a.last.arrays
    run.server.push(a.last)
    with pytest.raises(FloatingPointError):
        b.push(20, [1, 1, np.nan, 1, 1, 1])
    for bad in ([good[..., 1:]], [good.astype("i2")], [good, good], []):
        with pytest.raises(ValueError, match="does not fit"):
            run.server.push(b.last._replace(arrays=bad))
    with pytest.raises(ValueError, match="in this round already"):
        a.push(20, 50)
    assert run.server.news == news
    run.round(10, [b], [3])
    run.server.push(b.last)
    np.testing.assert_allclose(run.center, -2, rtol=1e-6)
    assert run.server.books == {"applied": 2, "clipped": 0, "dropped": 6}


def test_a_round_that_would_overflow_the_center_is_dropped():
    run = Run(jaxdist.local_sgd(sync_every=PERIOD, outer=optax.sgd(1e10)))
    (answer,) = run.round(10, [run.join()], [1e30])
    assert answer.was_dropped and not run.center.any() and run.server.books["dropped"] == 1


@pytest.mark.parametrize("size", [1e3, 1e30])
def test_a_diverged_island_is_clipped_for_as_long_as_it_goes_on(size):
    run = Run()
    a, b = run.join(), run.join()
    run.round(10, [a, b], [1, 1])
    for position in range(20, 120, 10):
        was, answers = run.center, run.round(position, [a, b], [1, size])
        np.testing.assert_allclose(run.center - was, -(1 + 10) / 2, rtol=1e-5)
        assert [answer.was_clipped for answer in answers] == [False, True]
    assert run.server.books["clipped"] == 10


def test_a_fast_island_among_slow_ones_is_never_clipped():
    run = Run()
    clients = [run.join() for _ in range(6)]
    for number, rate in enumerate([0, 1, 3, 5, 7, 9, 9, 9, 9, 1, 0.5], 1):  # a warm-up and a decay
        run.round(10 * number, clients, [rate, *[rate / 50] * 5])
    assert run.server.books["clipped"] == 0


@pytest.mark.parametrize("seed", sampled(range(6), 0))
@pytest.mark.parametrize("codec", [None, codecs.quantize(4)])
def test_each_push_is_applied_once_or_dropped_and_all_hold_one_center(codec, seed):
    rng, run = random.Random(seed), Run(jaxdist.local_sgd(sync_every=PERIOD, codec=codec))
    server, clients, waiting, pushed, in_round, total, seen = run.server, [], {}, 0, [], 0.0, set()
    version = 0
    for _ in range(400):
        client = rng.choice(clients) if clients else None
        action = rng.choice(["join", "leave", "repeat", "wait", *["call", "answer", "fetch"] * 4])
        position = server.news.called[0] if clients else 0
        try:
            if client is None or (action == "join" and len(clients) < 5):
                clients.append(run.join())
            elif action == "leave":
                server.leave(client.token)
                clients.remove(client)
            elif action == "wait":
                run.now += rng.choice([0.4, 30])
            elif action == "repeat" and client.sequence:
                server.push(client.last)
                seen.add("repeat")
            elif action in ("call", "answer") and client not in waiting:
                delta, pushed = np.float32([rng.uniform(1, 2)] * SIZE), pushed + 1
                client.push(position + PERIOD * (action == "call"), delta)
                waiting[client], _ = version, in_round.append(delta)
            elif action == "fetch" and waiting.get(client, version) < version:
                seen.add("late" if version > client.version + 1 else "in time")
                del waiting[client]
                client.fetch()
                np.testing.assert_array_equal(client.center, run.center)
        except Absent:
            seen.add("absent")
            pushed += action == "repeat"  # a server that has forgotten an island cannot tell
            clients.remove(client)
        if server._centers[0].version > version:
            version, total, in_round = version + 1, total + np.mean(in_round, 0), []
        held_back = server._centers[0].held.feedback.residual if codec else 0
        np.testing.assert_allclose(run.center + held_back, -total * np.ones(SIZE), rtol=1e-4)
        assert server.books["applied"] + server.books["dropped"] + len(in_round) == pushed
    assert seen >= {"repeat", "late", "in time"} and version > 10


def test_memory_does_not_grow_with_rounds_or_with_how_far_behind_an_island_is():
    run = Run(jaxdist.diloco(sync_every=PERIOD, codec=codecs.quantize(8)))
    a, behind = run.join(), run.join()
    held = []
    for position in range(10, 400, 10):
        behind.push(position, 1)  # and never fetches
        run.round(position, [a], [1])
        held.append(len(jax.live_arrays()) + len(run.server._centers[0]._changes))
    assert held[-1] <= held[5]
    assert behind.fetch().update.changes == []
    np.testing.assert_array_equal(behind.center, a.center)


def test_a_new_server_carries_on_from_the_checkpoint(tmp_path):
    method = jaxdist.diloco(sync_every=PERIOD, codec=codecs.quantize(2))
    deltas, make = np.random.default_rng(0).normal(size=(4, SIZE)), functools.partial(Run, method)
    unbroken = make()
    for run in (unbroken, make(folder=tmp_path)):
        client = run.join()
        for number in range(2):
            run.round(10 * (number + 1), [client], deltas[number:][:1])
        run.server.leave(client.token)
    for run in (unbroken, resumed := make(folder=tmp_path)):
        client = run.join()
        assert client.welcome[:4:3] == (1, True) and client.welcome.news.called == (20,)
        run.round(30, [client], deltas[2:3])
        run.server.leave(client.token)
    np.testing.assert_array_equal(resumed.center, unbroken.center)
    with pytest.raises(ValueError, match=r"the run in .* the method is local_sgd here"):
        Run(folder=tmp_path).join()
    with pytest.raises(ValueError, match="holds the run '', and this is 'other'"):
        make(folder=tmp_path, name="other").join()


def test_a_joiner_on_a_slow_link_stays_a_member_until_it_has_caught_up():
    run = Run(jaxdist.local_sgd(sync_every=PERIOD, codec=codecs.quantize(4)), size=2560)
    a, joiner, positions = run.join(), run.join(), itertools.count(PERIOD, PERIOD)
    for missed in (6, 5, 3):  # the center is 7.7 answers long, and each download is shorter
        for number in range(missed):
            run.round(next(positions), [a], [1], wait=int(number == 0))  # it is waited for once
        answer, _ = run.round(next(positions), [joiner, a], [1, 1])
        assert len(answer.update.changes) == missed + 1
        np.testing.assert_array_equal(joiner.center, run.center)


def test_a_delta_that_misses_the_first_round_waits_for_a_long_period():
    run = Run()
    a, b = run.join(), run.join()
    run.now += 100
    run.round(10, [a], [1], wait=1)
    b.push(10, 5)
    run.now += 99
    run.server.leave(run.join().token)  # anything that looks at the clock
    run.round(20, [a], [1])
    assert (run.center == -1 - (5 + 1) / 2).all()


def test_a_refused_founder_binds_no_one():
    run = Run(jaxdist.elastic_averaging(alpha=1.0))
    with pytest.raises(ValueError, match="unstable"):
        run.join()
    run.plan = Run().plan
    assert run.join().welcome.island == 0


def test_a_state_that_is_ahead_of_the_run_is_refused():
    run = Run()
    run.join()
    with pytest.raises(ValueError, match="from step 500, but the run on this link is at 0"):
        run.join(step=500, island=1)
