"""Interleaved timing, and the tables that the benchmarks print."""

import platform
import statistics
import time

import jax


def interleaved(entrants, rounds=9):
    """Median seconds a call. Entrants take turns, so that drift in the machine hits all alike."""
    seconds = {name: [] for name in entrants}
    for round_number in range(rounds + 1):
        for name, call in entrants.items():
            start = time.perf_counter()
            jax.block_until_ready(call())
            if round_number:  # the first compiles
                seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(times) for name, times in seconds.items()}


def repeated(step, state, times, *args):
    """A call that advances donated `state` by `times` steps."""

    def call():
        nonlocal state
        for _ in range(times):
            state = step(state, *args)
        return state

    return call


def print_table(title, header, rows):
    print(f"\n{title} (jax {jax.__version__}, Python {platform.python_version()})\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
