"""Reading a compiled program: its peak memory, and its instructions and collectives from XLA's HLO text.

That text is no stable format, so whatever the parser does not know is an error, never a figure that is too low.
Training needs only `memory_use`, which does not read the text.
"""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax

from jtrain.errors import UserError

COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")
CONTROL_FLOW = ("while", "call", "conditional")
FUSIONS = ("fusion", "fusion-start")  # the second runs on another stream, but shares the bandwidth

_HEADER = re.compile(r"(ENTRY )?%(\S+) \(.*\{")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\(([^)]*)\)(.*)")
_ARRAY = re.compile(r"([a-z]\w*)\[([\d,]*)\](\{[^}]*\})?")
_DTYPE = re.compile(r"pred|token|([sufc]|bf)\d+(e\dm\d\w*)?")
_PUNCTUATION = re.compile(r"/\*index=\d+\*/|[(), ]")
_NAME = re.compile(r"%([\w.\-]+)")
_CALL = re.compile(r"\b(?:body|calls|to_apply|true_computation|false_computation|branch_computations)=(\{.*?\}|[^,]+)")


class UnreadableHlo(UserError):
    """XLA's text has changed, most likely with a new JAX."""

    def __init__(self, problem: str, text: str) -> None:
        super().__init__(
            f"Cannot read the program that JAX {jax.__version__} compiled: {problem}, in {text.strip()[:300]!r}.\n"
            "Use a newer jtrain or an older JAX, and please report this. Training does not need it, and still works."
        )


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
        match = re.search(pattern, self.attributes)
        return match[1] if match else ""

    @property
    def scope(self) -> str:
        """Where in the traced program it comes from."""
        return self.attribute(r'op_name="([^"]*)"')

    @property
    def callees(self) -> list[str]:
        """The computations that it runs, but for a loop's condition."""
        own = self.attributes.partition("backend_config=")[0]  # that may hold a whole Pallas kernel
        return [name for names in _CALL.findall(own) for name in _NAME.findall(names)]


Computation = dict[str, Instruction]
"""In order, with the result last."""


class Module(NamedTuple):
    computations: dict[str, Computation]
    entry: str

    @classmethod
    def of(cls, compiled: jax.stages.Compiled) -> "Module":
        """Raises `UnreadableHlo` at anything in or of a computation that it does not know."""
        text, entry = compiled.as_text() or "", ""
        computations: dict[str, Computation] = {}
        current: Computation | None = None
        for line in filter(None, text.split("\n")):
            header = _HEADER.fullmatch(line)
            if current is not None and line.startswith("}"):
                current = None
            elif current is not None:
                instruction = _parse_instruction(line, current, computations)
                current[instruction.name] = instruction
            elif header:
                current = computations[header[2]] = {}
                entry = header[2] if header[1] else entry
            elif line.endswith("{") or line[0] in " }%":  # the rest are the module's title and source locations
                raise UnreadableHlo("an unknown line outside the computations", line)
        if not entry or current is not None:
            raise UnreadableHlo("no whole entry computation", text)
        return cls(computations, entry)


class Collective(NamedTuple):
    kind: str
    loop_depth: int
    """0 runs once a step; the loops are those over micro-batches and over layers."""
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
    """Each collective in the program, once however often it runs."""
    module = Module.of(compiled)

    def within(computation: str, depth: int) -> Iterator[Collective]:
        for instruction in module.computations[computation].values():
            kind = instruction.opcode.removesuffix("-start")
            if kind in COLLECTIVES:
                yield Collective(kind, depth, max(array.size for array in instruction.results))
            if not instruction.opcode.endswith(("-update", "-done")):  # these name their start's callee again
                for callee in instruction.callees:
                    yield from within(callee, depth + (instruction.opcode == "while"))

    return list(within(module.entry, 0))


def _parse_instruction(line: str, earlier: Computation, computations: dict[str, Computation]) -> Instruction:
    """XLA prints an instruction after its operands, and after the computations that it calls."""
    match = _INSTRUCTION.fullmatch(line)
    if not match:
        raise UnreadableHlo("an unknown line", line)
    name, types, opcode, inside, attributes = match.groups()
    if _PUNCTUATION.sub("", _ARRAY.sub("", types)):
        raise UnreadableHlo("an unknown shape", line)
    results = []
    for dtype, sizes, layout in _ARRAY.findall(types):
        if not _DTYPE.fullmatch(dtype):
            raise UnreadableHlo(f"the unknown dtype {dtype}", line)
        results.append(ArrayType(dtype, tuple(int(n) for n in sizes.split(",") if n), on_host="S(5)" in layout))
    operands = [inside] if opcode == "parameter" else _NAME.findall(inside)
    has_operands = opcode not in ("parameter", "constant")
    if has_operands and (_PUNCTUATION.sub("", _NAME.sub("", inside)) or any(x not in earlier for x in operands)):
        raise UnreadableHlo("an unknown operand", line)
    instruction = Instruction(name, results, opcode, operands, attributes)
    callees = instruction.callees
    if any(callee not in computations for callee in callees) or (opcode in CONTROL_FLOW + FUSIONS and not callees):
        raise UnreadableHlo("a call of an unknown computation", line)
    return instruction
