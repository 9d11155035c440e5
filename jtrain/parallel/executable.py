"""What a compiled step needs and does, read from the executable."""

import functools
import math
import re
from collections import defaultdict
from typing import NamedTuple

import jax

_COMPUTATION = re.compile(r"(?:ENTRY )?%(\S+) \(.*\{$")
_CALL = re.compile(r"\b(body|condition|calls|to_apply|true_computation|false_computation)=%([\w.\-]+)")
_COLLECTIVE = re.compile(r" = (.*?) (all-reduce|all-gather|reduce-scatter|all-to-all|collective-permute)(?:-start)?\(")


class Collective(NamedTuple):
    kind: str
    loop_depth: int
    """0 runs once a step; the loops are those over micro-steps and over layers."""
    largest_array: int
    """Elements, in the largest of its results."""


def peak_bytes(compiled: jax.stages.Compiled) -> int:
    """On one device. Donated arguments come back as outputs, and count once."""
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return held + memory.temp_size_in_bytes


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    callers: defaultdict[str, list[tuple[str, bool]]] = defaultdict(list)
    found, computation = [], ""
    for line in (compiled.as_text() or "").splitlines():
        if header := _COMPUTATION.match(line):
            computation = header[1]
        for how, callee in _CALL.findall(line):
            callers[callee].append((computation, how == "body"))
        if match := _COLLECTIVE.search(line):
            shapes = re.findall(r"\[([\d,]*)\]", match[1])
            sizes = (math.prod(int(size) for size in shape.split(",") if size) for shape in shapes)
            found.append((match[2], computation, max(sizes)))

    @functools.cache
    def depth(name: str) -> int:
        return max((depth(caller) + is_loop for caller, is_loop in callers[name]), default=0)

    return [Collective(kind, depth(computation), size) for kind, computation, size in found]
