"""Prints what the machine code of each kernel allows, for GPUs that need not be here.

    .venvs/gpu-compile/bin/python scripts/machine_code.py

Each kernel is compiled to PTX by XLA, assembled by `ptxas` and read with `nvdisasm`. Its main loop is the shortest
cycle through a matrix instruction: for attention, the visit to a block that needs no mask. All are in bf16.

A multiprocessor has four schedulers. Each issues one instruction of one warp in a cycle, and has one tensor core. So

    share of the matrix peak = cycles of useful matrix work / max(instructions, cycles of all matrix work)

for one warp and one trip. Useful work follows from the kernel's tiling; Triton does more when it gives two warps the
same rows. A loop of 1,271 instructions with 32 matrix ones, of 8 cycles each on an A100, reaches at most 20%. This is
a ceiling and no measurement: latencies, barriers, shared memory's bandwidth and slower pipes can only lower it.

A kernel without matrix instructions is bound by memory if its instructions take less time than its bytes, even when
each is charged two cycles, as integer instructions are.
"""

import collections
import contextlib
import functools
import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["JAX_PLATFORMS"] = "cpu"

import jax
import jax.numpy as jnp
from jax._src.lib import cuda_path

from jtrain.kernels.attention import mosaic_keys, mosaic_pipeline, pallas_mosaic
from jtrain.kernels.attention import pallas_triton as triton_attention
from jtrain.kernels.attention.dispatch import ONE_PASS, load_attention
from jtrain.kernels.attention.flash import MATMULS, Segments
from jtrain.kernels.fused import swiglu_mosaic
from jtrain.kernels.gpus import GPUS
from jtrain.kernels.nf4 import pallas_triton as triton_nf4
from jtrain.kernels.nf4.format import BLOCK
from jtrain.parallel.layout import Layout

jax.config.update("jax_enable_compilation_cache", False)  # a hit would dump nothing


class Clock(NamedTuple):
    hertz: float
    matrix_flops: int
    """Of one tensor core in one cycle, from 16 bits into 32."""


CLOCKS = {"a100": Clock(1.41e9, 512), "l4": Clock(2.04e9, 256), "h100": Clock(1.83e9, 1024)}

_DTYPE = jnp.dtype(jnp.bfloat16)
_WARP, _SCHEDULERS = 32, 4


class Instruction(NamedTuple):
    opcode: str
    successors: tuple[int, ...]

    @property
    def matrix_flops(self) -> int:
        """Of one warp. Four warps share an `HGMMA`."""
        shape = re.match(r"HGMMA\.(\d+)x(\d+)x(\d+)", self.opcode) or re.match(r"HMMA\.(16)(8)(\d+)", self.opcode)
        warps = 4 if self.opcode.startswith("HGMMA") else 1
        return 2 * math.prod(map(int, shape.groups())) // warps if shape else 0


class MachineCode(NamedTuple):
    instructions: list[Instruction]
    spilled_bytes: int


class MatrixLoop(NamedTuple):
    """One trip of one warp."""

    gpu: str
    kernel: str
    head_dim: int | None
    instructions: int
    matrix_instructions: int
    matrix_flops: int
    useful_flops: int
    spilled_bytes: int

    @classmethod
    def of(cls, gpu: str, kernel: str, head_dim: int | None, code: MachineCode, useful_flops: int) -> "MatrixLoop":
        flops = [instruction.matrix_flops for instruction in main_loop(code.instructions)]
        if sum(flops) < useful_flops:
            raise ValueError(f"The loop found in {kernel} does {sum(flops)} FLOPs of the {useful_flops} that it must.")
        matrix_instructions = len(flops) - flops.count(0)
        return cls(gpu, kernel, head_dim, len(flops), matrix_instructions, sum(flops), useful_flops, code.spilled_bytes)

    @property
    def share(self) -> float:
        return self.useful_flops / max(self.instructions * CLOCKS[self.gpu].matrix_flops, self.matrix_flops)

    def cells(self) -> tuple[object, ...]:
        name = f"{self.kernel}, heads of {self.head_dim}" if self.head_dim else f"{self.kernel} (1)"
        useful = self.matrix_instructions * self.useful_flops // self.matrix_flops
        return name, self.instructions, self.matrix_instructions, useful, self.spilled_bytes, f"{self.share:.0%}"


class Stream(NamedTuple):
    """One warp of a kernel that has no loop and no matrix instruction."""

    gpu: str
    kernel: str
    instructions: int
    moved_bytes: float
    spilled_bytes: int

    @classmethod
    def of(cls, gpu: str, kernel: str, code: MachineCode, moved_bytes: float) -> "Stream":
        if any(after < index for index, each in enumerate(code.instructions) for after in each.successors):
            raise ValueError(f"{kernel} has a loop, so it issues more instructions than it lists.")
        return cls(gpu, kernel, len(code.instructions), moved_bytes, code.spilled_bytes)

    @property
    def issue_cycles(self) -> int:
        return 2 * self.instructions

    @property
    def memory_cycles(self) -> float:
        """With an equal part of the bandwidth for each scheduler."""
        sheet = GPUS[self.gpu]
        bytes_per_cycle = sheet.gigabytes_per_second * 1e9 / CLOCKS[self.gpu].hertz
        return self.moved_bytes * sheet.multiprocessors * _SCHEDULERS / bytes_per_cycle

    def cells(self) -> tuple[object, ...]:
        bound = "memory" if self.issue_cycles < self.memory_cycles else "its instructions"
        reason = f"{self.moved_bytes:,.0f} bytes take {self.memory_cycles:,.0f} cycles, issuing {self.issue_cycles:,}"
        return self.kernel, self.instructions, 0, 0, self.spilled_bytes, f"bound by {bound}: {reason}"


def attention_loops(gpu: str, backend: str, head_dim: int) -> list[MatrixLoop]:
    hardware = Layout.absent(GPUS[gpu]).hardware
    forms = [load_attention(name, hardware) for name in ((backend, ONE_PASS) if backend == "mosaic" else (backend,))]

    def differentiate(positions: jax.Array, *qkv: jax.Array) -> Any:
        segments = Segments.from_positions(positions)
        passes = [jax.vjp(functools.partial(attention, segments=segments), *qkv) for attention in forms]
        return [pull_back(passes[0][0]) for _, pull_back in passes]

    batch = 128, 1024  # unusual: Mosaic prints a kernel only the first time that a process compiles it
    qkv = [jax.ShapeDtypeStruct((*batch, heads, head_dim), _DTYPE) for heads in (14, 2, 2)]
    ptx = compile_to_ptx(gpu, differentiate, [jax.ShapeDtypeStruct(batch, jnp.int32), *qkv])
    if backend == "mosaic":
        tilings = [pallas_mosaic._FORWARD_TILINGS, pallas_mosaic._DQ_TILINGS]
        tilings += [mosaic_keys._DKV_TILINGS, mosaic_keys._ONE_PASS_TILINGS]
        scores_per_warp = [mosaic_pipeline.ROWS * tiling[head_dim].walked // 4 for tiling in tilings]
    else:
        scores_per_warp = [t.own * t.walked // t.warps for t in triton_attention._tilings(head_dim, _DTYPE)]
    return [
        MatrixLoop.of(gpu, f"{backend} {name}", head_dim, assemble(ptx, name), matmuls * 2 * scores * head_dim)
        for (name, matmuls), scores in zip(MATMULS.items(), scores_per_warp, strict=False)  # Triton lacks the last
    ]


def nf4_kernels(gpu: str) -> tuple[Stream, list[MatrixLoop]]:
    """The kernel that dequantises, and the fused products, for a 7B's MLP."""
    tokens, outputs, inputs = 1024, 18944, 3584
    backend = triton_nf4.TritonNf4(interpret=False, fused=frozenset({(tokens, outputs, inputs)}))

    def products(x: jax.Array, codes: jax.Array, scales: jax.Array) -> Any:
        out = backend.forward(x, codes, scales)
        return backend.backward(out, codes, scales), backend.dequantise(codes, scales, x.dtype)

    arrays = ((tokens, inputs), _DTYPE), ((outputs, inputs // 2), jnp.uint8), ((outputs, inputs // BLOCK), jnp.float32)
    ptx = compile_to_ptx(gpu, products, [jax.ShapeDtypeStruct(*array) for array in arrays])
    tile_values = triton_nf4._TILE_ROWS * BLOCK
    moved_bytes = tile_values * (1 / 2 + 4 / BLOCK + _DTYPE.itemsize) / triton_nf4._FEW_WARPS
    stream = Stream.of(gpu, "pallas nf4_dequantise", assemble(ptx, "nf4_dequantise"), moved_bytes)
    useful_flops = 2 * triton_nf4._TILE_TOKENS * tile_values // triton_nf4._MANY_WARPS
    names = "nf4_forward", "nf4_backward"
    return stream, [MatrixLoop.of(gpu, f"pallas {name}", None, assemble(ptx, name), useful_flops) for name in names]


def swiglu_loops(gpu: str) -> list[MatrixLoop]:
    """For the 0.5B's MLP."""
    tokens, hidden, inner, backend = 4096, 896, 4864, swiglu_mosaic.MosaicSwiglu(interpret=False)

    def both(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> Any:
        return backend.backward(x, down, backend.forward(x, gate_up)[0])

    shapes = (tokens, hidden), (2 * inner, hidden), (hidden, inner)
    ptx = compile_to_ptx(gpu, both, [jax.ShapeDtypeStruct(shape, _DTYPE) for shape in shapes])
    useful_flops = 2 * swiglu_mosaic._TILE**2 * swiglu_mosaic._SLAB // 4
    names = "swiglu_forward", "swiglu_backward"
    return [MatrixLoop.of(gpu, f"mosaic {name}", None, assemble(ptx, name), useful_flops) for name in names]


def compile_to_ptx(gpu: str, function: Callable[..., Any], shapes: list[Any]) -> list[str]:
    """The PTX of each module that the function compiles to."""
    layout = Layout.absent(GPUS[gpu])
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        lowered = jax.jit(function).trace(*layout.placed(shapes)).lower(lowering_platforms=("cuda",))
    with tempfile.TemporaryDirectory() as folder:
        # Given a folder, Mosaic would also write its IR after every pass, which takes far longer than compiling.
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTX="1"), _stdout_to(Path(folder, "mosaic.ptx")):
            lowered.compile({"xla_dump_to": folder, "xla_dump_emitter_re": "ptx"})
        text = "".join(path.read_text() for path in Path(folder).glob("*.ptx"))
    return re.split(r"^(?=\.version )", text, flags=re.MULTILINE)


@contextlib.contextmanager
def _stdout_to(path: Path) -> Iterator[None]:
    """Redirects standard output, including what C++ writes."""
    original = os.dup(1)
    try:
        with path.open("w") as file:
            os.dup2(file.fileno(), 1)
            yield
    finally:
        os.dup2(original, 1)
        os.close(original)


def assemble(modules: list[str], kernel: str) -> MachineCode:
    (ptx,) = (module for module in modules if re.search(rf"\.entry \w*{kernel}", module))
    (architecture,) = re.findall(r"^\.target (\w+)", ptx, re.MULTILINE)
    with tempfile.TemporaryDirectory() as folder:
        source, binary = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = _ptxas("-v", f"-arch={architecture}", source, "-o", binary)
        listing = _run(_installed("nvdisasm")[0], "--print-code", binary)
    return MachineCode(parse(listing), sum(map(int, re.findall(r"(\d+) bytes spill stores", report))))


def _ptxas(*arguments: str | Path) -> str:
    """With two CUDA installs, XLA and Mosaic may each write PTX for a different one."""
    *earlier, last = _installed("ptxas")
    for path in earlier:
        try:
            return _run(path, *arguments)
        except RuntimeError as error:
            if "Unsupported .version" not in str(error):
                raise
    return _run(last, *arguments)


def _installed(program: str) -> list[str]:
    folders = f"{cuda_path}/bin", Path(sys.executable).parent, *os.get_exec_path(), "/usr/local/cuda/bin"
    paths = list(filter(None, (shutil.which(program, path=folder) for folder in folders)))
    if not paths:
        raise FileNotFoundError(f"{program} is not on the path. `make test-gpu-compile` installs it.")
    return paths


def _run(*command: str | Path) -> str:
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        raise RuntimeError(f"{command[0]} failed: {result.stderr}")
    return result.stdout + result.stderr


def parse(listing: str) -> list[Instruction]:
    labels: dict[str, int] = {}
    texts: list[str] = []
    for line in listing.splitlines():
        label, listed = re.match(r"(\.L_\w+):", line), re.match(r"\s*/\*[0-9a-f]+\*/\s+(.*?)\s*;", line)
        if label:
            labels[label[1]] = len(texts)
        elif listed:
            texts.append(listed[1])

    instructions = []
    for index, text in enumerate(texts):
        opcode, _, operands = re.sub(r"^@\S+\s+", "", text).partition(" ")
        successors = [labels[label] for label in re.findall(r"\.L_\w+", operands) if opcode.startswith("BRA")]
        is_conditional = text.startswith("@") or "," in operands
        if index + 1 < len(texts) and (is_conditional or not opcode.startswith(("BRA", "EXIT", "RET"))):
            successors.append(index + 1)
        instructions.append(Instruction(opcode, tuple(successors)))
    return instructions


def main_loop(instructions: list[Instruction]) -> list[Instruction]:
    starts = (index for index, instruction in enumerate(instructions) if instruction.matrix_flops)
    return min(filter(None, (_shortest_cycle(instructions, start) for start in starts)), key=len)


def _shortest_cycle(instructions: list[Instruction], start: int) -> list[Instruction]:
    """Empty if `start` is in no loop."""
    reached_from, queue = {}, collections.deque([start])
    while queue and start not in reached_from:
        index = queue.popleft()
        for successor in instructions[index].successors:
            if successor not in reached_from:
                reached_from[successor] = index
                queue.append(successor)
    cycle, index = [], start
    while index in reached_from:
        cycle.append(instructions[index])
        index = reached_from.pop(index)
    return cycle


def attention_backends(gpu: str) -> tuple[str, ...]:
    """The backends written in Pallas that run on the GPU."""
    return ("mosaic", "pallas") if GPUS[gpu].capability == (9, 0) else ("pallas",)


def main() -> None:
    print("| GPU | Kernel | Instructions | Matrix | Useful | Spilled bytes | Share of the matrix peak |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for gpu in CLOCKS:
        rows: list[MatrixLoop | Stream] = []
        for backend in attention_backends(gpu):
            for head_dim in (64, 128):
                rows += attention_loops(gpu, backend, head_dim)
        if "mosaic" in attention_backends(gpu):
            rows += swiglu_loops(gpu)
        dequantise, fused = nf4_kernels(gpu)
        for row in (*rows, dequantise, *fused):
            print(f"| {gpu.upper()} | {' | '.join(map(str, row.cells()))} |", flush=True)
    print("\n(1) Fused products are used where timing on the GPU says that they win; untimed, for one block.")
    print(f"These figures are for blocks of {triton_nf4._TILE_TOKENS} tokens.")


if __name__ == "__main__":
    main()
