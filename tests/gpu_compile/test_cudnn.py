"""cuDNN compiles only on a real GPU. Here it is lowered, as far as the call that XLA is given."""

import functools
import re

import cards
import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.sharding import PartitionSpec as P

from jtrain.kernels.attention.dispatch import AttentionShape, attention_backends, run_passes

SHAPE = AttentionShape(2, 256, 14, 2, 64, jnp.dtype("bfloat16"), documents=9)


def lowered_calls(gpu, passes, monkeypatch):
    """On eight GPUs, each with its own rows, as in a step."""
    machine = cards.machine(gpu, 8)
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: machine.target.capability >= (9, 0))
    plan, rows = machine.plan, (8 * SHAPE.batch, SHAPE.length)
    spec = P(plan.rows.spec[1])
    shaped = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(plan.mesh, spec))
    arrays = [shaped((*rows, heads, SHAPE.head_dim), SHAPE.dtype) for heads in (14, 14, 2, 2)]
    run = functools.partial(run_passes, attention_backends(machine.target, SHAPE).load("cudnn"), passes)
    with jax.sharding.use_abstract_mesh(plan.mesh.abstract_mesh):
        traced = jax.jit(plan.per_device(run, spec, spec)).trace(shaped(rows, jnp.int32), *arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_x(gpu, monkeypatch):
    text = lowered_calls(gpu, "saved", monkeypatch)
    for line in text.splitlines():
        if "custom_call" in line:
            print(
                re.sub(r'backend_config = .*?"[,}] ?(?=[a-z_]+ =)', "", line)[:200],
                line[-500:],
                re.findall("max_seg.{20}", line),
            )
