"""Which of a GPU executable's collectives run beside a matmul, read from its schedule."""

from collections.abc import Iterator

import jax

from jtrain.executable.cost import CONTROL_FLOW, matmuls, trips
from jtrain.executable.footprint import COLLECTIVES
from jtrain.executable.hlo import Computation, Instruction, Module


def exposed_collective_share(compiled: jax.stages.Compiled) -> float:
    """Of the bytes in a step's collectives, the share with no matmul between their start and their end."""
    module = Module.of(compiled)
    transfers = list(_transfers(module, module.entry, 1))
    total = sum(size for size, _ in transfers)
    return sum(size for size, is_hidden in transfers if not is_hidden) / total if total else 0.0


def _transfers(module: Module, name: str, runs: float) -> Iterator[tuple[float, bool]]:
    """Each collective's bytes in all its runs, counted where the array is whole, and whether a matmul hides it."""
    computation = module.computations[name]
    schedule = list(computation.values())
    for place, start in enumerate(schedule):
        if start.opcode in CONTROL_FLOW:
            for callee in start.callees:
                yield from _transfers(module, callee, runs * trips(start))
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
    return any(matmuls(module, computation, instruction))
