"""What a compiled program sends between workers, read from its collectives' device groups."""

import math
import re
from typing import NamedTuple

import numpy as np

_KINDS = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


class Collective(NamedTuple):
    kind: str
    result_bytes: int
    groups: list[list[int]]

    @property
    def operand_bytes(self):
        size = len(self.groups[0])
        return self.result_bytes * {"all-gather": 1 / size, "reduce-scatter": size}.get(
            self.kind, 1
        )


def collectives_of(lowered):
    lines = re.findall(rf"= (.*?) ({_KINDS})(?:-start)?\((.*)", lowered.compile().as_text())
    return [Collective(kind, bytes_of(shapes), _groups(rest)) for shapes, kind, rest in lines]


def crossing(found, devices_a_worker):
    """The bytes that worker 0's devices hand to collectives in which another worker takes part."""
    return sum(
        c.operand_bytes
        * sum(device < devices_a_worker for device in (group[:1] if "permute" in c.kind else group))
        for c in found
        for group in c.groups
        if max(group) >= devices_a_worker
    )


def bytes_of(shapes):
    return sum(
        math.prod(int(n) for n in dims.split(",") if n) * int(bits or 8) // 8
        for bits, dims in re.findall(r"[a-z]+(\d*)\[([\d,]*)\]", shapes)
    )


def _numbers(text):
    return [int(n) for n in re.findall(r"\d+", text)]


def _iota(sizes, order):
    ids = np.arange(math.prod(_numbers(sizes))).reshape(_numbers(sizes))
    return ids.transpose(_numbers(order)) if order else ids


def _groups(text):
    """XLA has three ways to spell them."""
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", text):
        return [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1])]
    if iota := re.search(r"replica_groups=\[(.*?)\]<=\[(.*?)\](T\(.*?\))?", text):
        return _iota(iota[2], iota[3]).reshape(_numbers(iota[1])).tolist()
    named = re.search(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}", text)
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", named[1])}
    ids = np.arange(math.prod(sizes.values()))
    if named[2]:
        iota = re.fullmatch(r"\[(.*?)\](T\(.*)?", named[2])
        ids = _iota(iota[1], iota[2]) if iota else np.array(_numbers(named[2]))
    assert ":" not in named[3], text
    axes = [list(sizes).index(name) for name in re.findall(r"'(\w+)'", named[3])]
    along = np.moveaxis(ids.reshape(*sizes.values()), axes, range(-len(axes), 0))
    return along.reshape(-1, math.prod(along.shape[-len(axes) :])).tolist()
