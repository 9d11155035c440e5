"""XLA's optimised program, parsed from its text.

A step's memory and collectives.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\](\{[^}]*\})?")
_NAME = re.compile(r"%([\w.\-]+)")
_CALL = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{.*?\}|[^,]+)")


class ArrayType(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    on_host: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def bytes(self) -> int:
        bits = re.search(r"\d+", self.dtype)
        return self.size * (int(bits[0]) if bits else 8) // 8

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"


class Instruction(NamedTuple):
    name: str
    results: list[ArrayType]
    opcode: str
    operands: list[str]
    """Names of instructions; for a parameter, its number."""
    attributes: str

    def attribute(self, pattern: str) -> str:
        """The pattern's first group, or nothing."""
        return match[1] if (match := re.search(pattern, self.attributes)) else ""

    @property
    def scope(self) -> str:
        """Where in the traced program it comes from."""
        return self.attribute(r'op_name="([^"]*)"')

    @property
    def callees(self) -> list[str]:
        return [name for names in _CALL.findall(self.attributes[:2000]) for name in _NAME.findall(names)]


Computation = dict[str, Instruction]
"""In order, with the result last."""


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Module":
        computations: dict[str, Computation] = {}
        current, entry = "", ""
        for line in (compiled.as_text() or "").splitlines():
            if header := _HEADER.match(line):
                current, entry = header[2], header[2] if header[1] else entry
                computations[current] = {}
            elif current and (match := _INSTRUCTION.match(line)):
                name, types, opcode, inside, attributes = match.groups()
                results = [
                    ArrayType(dtype, tuple(int(n) for n in sizes.split(",") if n), "S(5)" in layout)
                    for dtype, sizes, layout in _ARRAY.findall(types)
                ]
                operands = [inside] if opcode == "parameter" else _NAME.findall(inside)
                computations[current][name] = Instruction(name, results, opcode, operands, attributes)
        return cls(computations, entry)


COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


class Collective(NamedTuple):
    kind: str
    loop_depth: int
    """0 runs once a step; the loops are those over micro-steps and over layers."""
    largest_array: int
    """Elements, in the largest of its results."""


def memory_use(compiled: jax.stages.Compiled) -> tuple[int, int]:
    """Peak bytes on one device, and on its host. Donated arguments come back as outputs, and count once."""
    memory = compiled.memory_analysis()
    assert memory is not None
    held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    on_host = memory.host_argument_size_in_bytes + memory.host_output_size_in_bytes - memory.host_alias_size_in_bytes
    return held + memory.temp_size_in_bytes, on_host + memory.host_temp_size_in_bytes


def collectives(compiled: jax.stages.Compiled) -> list[Collective]:
    module = Module.of(compiled)

    def within(computation: str, depth: int) -> Iterator[Collective]:
        for instruction in module.computations[computation].values():
            if (kind := instruction.opcode.removesuffix("-start")) in COLLECTIVES:
                yield Collective(kind, depth, max(array.size for array in instruction.results))
            if not instruction.opcode.endswith(("-update", "-done")):  # these name their start's callee again
                for callee in instruction.callees:
                    yield from within(callee, depth + (instruction.opcode == "while"))

    return list(within(module.entry, 0))
