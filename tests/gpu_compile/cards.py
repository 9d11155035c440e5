"""Compiling for cards that are not here."""

import jax
import jax.numpy as jnp
import support

from jtrain.config.keys import to_settings
from jtrain.jobs.language_step import Workload
from jtrain.kernels.gpus import GPUS
from jtrain.models.architecture import parse_architecture
from jtrain.parallel.layout import Machine

jax.config.update("jax_enable_compilation_cache", False)  # it cannot load what was compiled for an absent card

NO_SPILLS = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}


def machine(card, count=1, hosts=1):
    return Machine.absent(GPUS[card], count, hosts)


def compile_function(card, function, shapes, options=None):
    plan = machine(card).plan
    with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
        traced = jax.jit(function).trace(*plan.placed(shapes))
        return traced.lower(lowering_platforms=("cuda",)).compile(options)


def workload(machine, model=support.QWEN_05B, steps=100, **changes):
    usual = {"data__seq_len": 1024, "memory__remat": "full"}
    settings = to_settings(support.make_config("unused", "unused", "unused", **usual | changes))
    arch, width = parse_architecture(model, ""), settings.data.seq_len
    return Workload(settings, arch, (), machine.sharded(settings.sharding), width, steps, jnp.dtype(jnp.bfloat16))
