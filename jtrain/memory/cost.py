"""The cost model of a GPU executable: a roofline for each kernel, and how much of the collectives matmuls hide.

A kernel takes as long as its matmuls or its memory traffic, whichever is longer. Those times leave out collectives and
copies to the host, which are taken to hide behind other work.
"""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jtrain import messages
from jtrain.memory.hlo import COLLECTIVES, CONTROL_FLOW, FUSIONS, ArrayType, Computation, Instruction, Module

_NO_KERNEL = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier")
_READS_A_PART = ("slice", "dynamic-slice", "gather")
_WRITES_A_PART = {"dynamic-update-slice": 1, "scatter": 2}  # the operand that is written
_PHASES = {"rematted": "recomputed ", "transpose(": "backward "}  # by the first of these in a scope
_WRAPPERS = re.compile(r"(trips|flops|share|bytes)=[\d.]+|jit\([^)]*\)|\w+\(|\)")
_STRUCTURE = re.compile("while|body|cond|checkpoint|closed_call|shard_map|pallas_call|mpmd_map|rematted_computation")


class Matmul(NamedTuple):
    flops: float
    bits: int
    """Of its inputs."""
    shortest_side: int
    pallas_call: str = ""
    """The name of the Pallas kernel that it is in, if any."""


class Rates(NamedTuple):
    flops_per_second: Callable[[Matmul], float]
    bytes_per_second: float
    launch_seconds: float


class Kernel(NamedTuple):
    """Its figures are for all its runs in a step."""

    name: str
    runs: float
    flops: float
    bytes: float
    seconds: float


def kernel_costs(compiled: jax.stages.Compiled, rates: Rates) -> list[Kernel]:
    """One device's kernels, the slowest first. Those that do the same in different layers count as one."""
    module = Module.of(compiled)

    def within(name: str, runs: float) -> Iterator[Kernel]:
        computation = module.computations[name]
        for instruction in computation.values():
            if instruction.opcode in CONTROL_FLOW:
                inner = runs * _trips(instruction)
                branches = (list(within(callee, inner)) for callee in instruction.callees)
                yield from max(branches, key=lambda kernels: sum(kernel.seconds for kernel in kernels))
            elif _is_kernel(instruction):
                products = list(_matmuls(module, computation, instruction))
                moved = _traffic(module, computation, instruction)
                multiplying = sum(product.flops / rates.flops_per_second(product) for product in products)
                seconds = rates.launch_seconds + max(multiplying, moved / rates.bytes_per_second)
                flops = sum(product.flops for product in products)
                yield Kernel(_label(instruction), runs, runs * flops, runs * moved, runs * seconds)

    by_name = itertools.groupby(sorted(within(module.entry, 1)), key=lambda kernel: kernel.name)
    totals = (Kernel(name, *map(sum, zip(*(kernel[1:] for kernel in alike), strict=True))) for name, alike in by_name)
    return sorted(totals, key=lambda kernel: -kernel.seconds)


def exposed_collective_share(compiled: jax.stages.Compiled) -> float:
    """Of the bytes in a step's collectives, the share with no matmul between their start and their end."""
    module = Module.of(compiled)
    transfers = list(_transfers(module, module.entry, 1))
    total = sum(size for size, _ in transfers)
    return sum(size for size, is_hidden in transfers if not is_hidden) / total if total else 0.0


def _is_kernel(instruction: Instruction) -> bool:
    return not (
        instruction.opcode in _NO_KERNEL + COLLECTIVES
        or (instruction.opcode.endswith(("-start", "-update", "-done")) and instruction.opcode not in FUSIONS)
        or "AllocateBuffer" in instruction.attribute(r'custom_call_target="([^"]*)"')
    )


def _trips(instruction: Instruction) -> float:
    """How often a loop or a branch runs: as XLA knows it, or else as `kernels/hints.py` says."""
    known = instruction.attribute(r'"known_trip_count":\{"n":"(\d+)"')
    hinted = re.search(r"trips=([\d.]+)\)*/(while|cond)$", instruction.scope)
    if instruction.opcode == "while" and not (known or hinted):
        messages.warn(f"The estimates count a loop of unknown length once: {instruction.scope or instruction.name}")
    return float(known or (hinted[1] if hinted else 1))


def _matmuls(module: Module, computation: Computation, instruction: Instruction) -> Iterator[Matmul]:
    if instruction.opcode in FUSIONS:
        fused = module.computations[instruction.callees[0]]
        for inner in fused.values():
            yield from _matmuls(module, fused, inner)
    elif instruction.opcode in ("dot", "custom-call") and instruction.operands:
        inputs = [array for name in instruction.operands for array in computation[name].results]
        axes = instruction.attribute(r'lhs_contracting_dim(?:s=\{|ensions":\[)([^}\]]*)')
        share = math.prod(map(float, set(re.findall(r"share=([\d.]+)", instruction.scope))))
        hinted = re.findall(r"flops=(\d+)/(\w+)", instruction.scope)
        if axes:
            depth = math.prod(inputs[0].shape[int(axis)] for axis in re.findall(r"\d+", axes))
            result = instruction.results[0]
            yield Matmul(2 * result.size * depth * share, _bits(inputs[0]), min((depth, *result.shape[-2:])))
        elif hinted:
            flops, name = hinted[-1]
            first = next(array for array in inputs if "f" in array.dtype)
            yield Matmul(int(flops) * share, _bits(first), min(*first.shape, *instruction.results[0].shape), name)


def _bits(array: ArrayType) -> int:
    return 8 * array._replace(shape=()).bytes


def _traffic(module: Module, computation: Computation, instruction: Instruction) -> int:
    """Bytes read and written. A slice reads only its part, and an update in place writes only its part."""
    hinted = re.search(r"bytes=(\d+)/", instruction.scope)
    if hinted and instruction.opcode == "custom-call":
        return int(hinted[1])
    if instruction.opcode in FUSIONS:
        body = module.computations[instruction.callees[0]]
        inputs = [name for name, inner in body.items() if inner.opcode == "parameter"]
    else:
        inputs = list(dict.fromkeys(instruction.operands))
        body = {name: computation[name]._replace(opcode="parameter") for name in inputs}
        body[instruction.name] = instruction
    root = next(reversed(body.values()))

    def size(name: str) -> int:
        results = body[name].results
        is_cublas = "__cublas" in body[name].attributes[:200]  # its last result is scratch space
        return sum(array.bytes for array in (results[:1] if is_cublas else results) if not array.on_host)

    def share_read(name: str) -> float:
        return min(1, sum(share_read_by(user, name) for user in body.values() if name in user.operands))

    def share_read_by(user: Instruction, name: str) -> float:
        if user.opcode in ("bitcast", "convert") and user is not root:
            return share_read(user.name)
        if user.operands[0] == name and user.opcode in _WRITES_A_PART:
            return size(user.operands[2]) / max(size(name), 1) if user.opcode == "scatter" else 0
        return size(user.name) / max(size(name), 1) if user.operands[0] == name and user.opcode in _READS_A_PART else 1

    def written(result: Instruction) -> int:
        if result.opcode in ("tuple", "bitcast"):
            return sum(written(body[name]) for name in result.operands)
        return size(result.operands[_WRITES_A_PART[result.opcode]] if result.opcode in _WRITES_A_PART else result.name)

    return round(sum(size(name) * share_read(name) for name in inputs)) + written(root)


def _label(instruction: Instruction) -> str:
    """Such as `backward mlp: dot_general -> bf16[8192,896]`. A fusion has the name of one of its operations."""
    scope = instruction.scope.split(";")[0]
    parts = [x for x in _WRAPPERS.sub("", scope).split("/") if x.isidentifier() and not _STRUCTURE.fullmatch(x)]
    phase = next((phase for mark, phase in _PHASES.items() if mark in scope), "")
    *places, operation = parts or [instruction.opcode]
    return f"{phase}{places[0] + ': ' if places else ''}{operation} -> {instruction.results[0]}"


def _transfers(module: Module, name: str, runs: float) -> Iterator[tuple[float, bool]]:
    """Each collective's bytes in all its runs, counted where the array is whole, and whether a matmul hides it."""
    computation = module.computations[name]
    schedule = list(computation.values())
    for place, start in enumerate(schedule):
        if start.opcode in CONTROL_FLOW:
            for callee in start.callees:
                yield from _transfers(module, callee, runs * _trips(start))
        elif start.opcode.removesuffix("-start") in COLLECTIVES:
            end = place if start.opcode in COLLECTIVES else _end_of(start, schedule)
            sent = sum(array.bytes for operand in start.operands for array in computation[operand].results)
            received = sum(array.bytes for array in schedule[end].results)
            beside = schedule[place + 1 : end]
            yield runs * max(sent, received), any(_multiplies(module, computation, each) for each in beside)


def _end_of(start: Instruction, schedule: list[Instruction]) -> int:
    done = start.opcode.replace("-start", "-done")
    return next(place for place, each in enumerate(schedule) if each.opcode == done and start.name in each.operands)


def _multiplies(module: Module, computation: Computation, instruction: Instruction) -> bool:
    if instruction.opcode in CONTROL_FLOW:
        callees = (module.computations[name] for name in instruction.callees)
        return any(_multiplies(module, callee, inner) for callee in callees for inner in callee.values())
    return any(_matmuls(module, computation, instruction))
