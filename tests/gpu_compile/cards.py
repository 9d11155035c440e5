"""Compiling for cards that are not here."""

import jax
import jax.numpy as jnp
import support

from jtrain.assemble.lora import lora_spec
from jtrain.assemble.program import Machine, make_program
from jtrain.config.keys import to_settings
from jtrain.kernels.target import Target
from jtrain.models.architecture import parse_architecture
from jtrain.models.blueprint import Blueprint
from jtrain.parallel.cards import CARDS, absent_devices
from jtrain.parallel.plan import ShardingPlan

NO_SPILLS = {"xla_gpu_fail_ptx_compilation_on_register_spilling": True}


def machine(card, count=1):
    devices = absent_devices(CARDS[card], count)
    return Machine(ShardingPlan(devices), Target.of(devices[0]), CARDS[card].memory_mib << 20, present=False)


def compile_function(card, function, shapes, options=None):
    plan = machine(card).plan
    with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
        traced = jax.jit(function).trace(*plan.placed(shapes))
        return traced.lower(lowering_platforms=("cuda",)).compile(options)


def program(card, model=support.QWEN_05B, **changes):
    settings = to_settings(support.make_config("unused", "unused", "unused", **{"data__seq_len": 1024} | changes))
    blueprint = Blueprint(parse_architecture(model, ""), lora_spec(settings.lora))
    return make_program(settings, blueprint, machine(card), settings.data.seq_len, 100, jnp.dtype(jnp.bfloat16))
