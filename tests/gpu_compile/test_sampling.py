"""The sampler's programs, compiled for GPUs that are not here."""

import absent
import jax
import jax.numpy as jnp
import pytest
import support

from jtrain.jobs.forward_pass import compute_dtype, frozen_shapes, make_sampler
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.kernels.decode.dispatch import load_decode
from jtrain.memory.cost import Rates, kernel_costs
from jtrain.memory.hlo import Module, collectives
from jtrain.parameters import size_in_bytes
from jtrain.sampling.choice import Choice
from jtrain.sampling.kv_cache import KVCache
from jtrain.sampling.programs import Packed, Slots

SLOTS, CAPACITY = 64, 1024
Shape = jax.ShapeDtypeStruct


class Compiler:
    def __init__(self, gpu, devices=1, model=support.QWEN_15B, **changes):
        built = absent.step_builder(absent.gpus(gpu, devices), model, **changes)
        settings, spec, self.layout = built.settings, built.spec, built.layout
        self.sampler = make_sampler(settings, spec, self.layout, 151_665)
        weights = frozen_shapes(settings, spec.base, self.layout, built.base_dtype, KernelChooser())[0]
        shapes = jax.eval_shape(self.sampler._in_compute_dtype, weights | self.layout.placed(spec.adapters))
        self.weights, self.programs = self.layout.placed(shapes, None), self.sampler.programs
        cache = KVCache.shapes(spec.arch, SLOTS * devices, CAPACITY, compute_dtype(settings, self.layout.hardware))
        self.cache = jax.tree.map(lambda x: Shape(x.shape, x.dtype, sharding=self.programs.cache_sharding), cache)

    def own(self, size, *rest, dtype=jnp.int32):
        return Shape((size * self.layout.data_size, *rest), dtype, sharding=self.programs.slot_sharding)

    def compile(self, program, *arguments):
        with jax.sharding.use_abstract_mesh(self.layout.mesh.abstract_mesh):
            return program.trace(*arguments).lower(lowering_platforms=("cuda",)).compile()

    def decode(self, choice):
        slots = Slots(*[self.own(SLOTS)] * 3, self.own(SLOTS, 2, dtype=jnp.uint32), self.own(SLOTS, 2))
        return self.compile(
            self.programs.decode, self.sampler._for_decoding(self.weights, SLOTS, 0), self.cache, slots, choice, 32, 8
        )

    def assert_in_place(self, compiled):
        """The cache is written over itself, and nothing but an update in place makes even one layer of it."""
        own = size_in_bytes(self.cache) // self.layout.data_size
        memory = compiled.memory_analysis()
        assert memory.alias_size_in_bytes >= own and memory.temp_size_in_bytes < own / 4
        layer = self.cache[0].size // self.layout.data_size // len(self.cache[0])
        instructions = [each for body in Module.of(compiled).computations.values() for each in body.values()]
        copies = [each for each in instructions if each.opcode in ("copy", "copy-start")]
        assert not [each for each in copies if CAPACITY in each.results[0].shape and each.results[0].size >= layer]


def bytes_of_a_step(compiler, compiled, filled):
    """The cost model takes a Pallas call to read its whole operands. This one reads one layer's filled blocks."""
    kernels = kernel_costs(compiled, Rates(lambda matmul: 1e15, 1e12, 0))
    (attention,) = (kernel for kernel in kernels if "decode_attention" in kernel.name)
    cache = size_in_bytes(compiler.cache)
    return sum(kernel.bytes for kernel in kernels) - attention.runs * cache + cache * filled / CAPACITY


@pytest.mark.parametrize("gpu", ["h100", "l4"])
@pytest.mark.parametrize("choice", [Choice(), Choice.of(0.7)], ids=["greedy", "sampled"])
def test_a_decode_step_moves_little_but_its_weights_and_its_filled_cache(gpu, choice):
    compiler = Compiler(gpu)
    compiled = compiler.decode(choice)
    compiler.assert_in_place(compiled)
    for filled in (64, 512, CAPACITY):
        needed = size_in_bytes(compiler.weights) + size_in_bytes(compiler.cache) * filled / CAPACITY
        ratio = bytes_of_a_step(compiler, compiled, filled) / needed
        print(f"{gpu}, {filled} tokens filled: {ratio:.3f}")
        # An H100 misses the goal of 1.3 until the cache is almost half full: docs/performance.md says why.
        assert 1 <= ratio <= (1.4 if gpu == "h100" and filled < 512 else 1.3)


@pytest.mark.parametrize(
    ("gpu", "devices", "changes"),
    [
        ("t4", 1, {"lora__rank": 16, "lora__quantize_base": True}),
        ("l4", 1, {"lora__rank": 16, "lora__quantize_base": True, "lora__double_quantize": True}),
        ("h100", 8, {}),
    ],
    ids=["t4-qlora", "l4-qlora", "8-h100"],
)
def test_no_program_copies_the_cache(gpu, devices, changes):
    compiler = Compiler(gpu, devices, **changes)
    attention, packed = compiler.sampler._attention_for(256), Packed(*[compiler.own(256)] * 3)
    prefill = compiler.compile(compiler.programs.prefill, attention, compiler.weights, compiler.cache, packed)
    fork = compiler.compile(compiler.programs.fork, compiler.cache, compiler.own(SLOTS))
    decode = compiler.decode(Choice.of(0.7, 0.9, 50))
    for compiled in (prefill, fork, decode):
        compiler.assert_in_place(compiled)
    assert not collectives(prefill) and not collectives(fork)
    assert all(each.largest_array <= 32 * SLOTS * devices for each in collectives(decode))


@pytest.mark.parametrize("gpu", ["a100", "l4", "h100"])
def test_the_decode_kernel_spills_no_registers(gpu):
    attention = load_decode("pallas", absent.gpus(gpu).hardware)
    for slots, repeats, head_dim, dtype in (
        (64, 6, 128, "bfloat16"),
        (1, 7, 64, "float16"),
        (8, 4, 128, "float32"),
        (64, 6, 256, "bfloat16"),
    ):
        cache = Shape((28, slots, 2, 32768, head_dim), dtype)
        shapes = (
            Shape((slots, 2, repeats, head_dim), dtype),
            cache,
            cache,
            Shape((), "int32"),
            *[Shape((slots,), "int32")] * 2,
        )
        assert "decode_attention" in absent.compile_function(gpu, attention, shapes, absent.NO_SPILLS).as_text()
