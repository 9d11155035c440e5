"""Compiling for GPUs that are not here."""

import jax
import jax.numpy as jnp
import support

from jtrain.kernels.gpus import GPUS
from jtrain.parallel.layout import Layout

jax.config.update("jax_enable_compilation_cache", False)  # it cannot load what was compiled for an absent gpu

NO_SPILLS = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}


def gpus(gpu, count=1, hosts=1):
    return Layout.absent(GPUS[gpu], count, hosts)


def compile_function(gpu, function, shapes, options=None):
    layout = gpus(gpu)
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        traced = jax.jit(function).trace(*layout.placed(shapes))
        return traced.lower(lowering_platforms=("cuda",)).compile(options)


def step_builder(devices, model=support.QWEN_05B, steps=100, **changes):
    usual = {"data__seq_len": 1024, "memory__offload": "auto"}
    return support.step_builder(devices, model, steps, jnp.bfloat16, **usual | changes)
