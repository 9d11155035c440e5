"""cuDNN compiles only on a real GPU. Here it is lowered, as far as the call that XLA is given."""

import functools
import re

import absent
import jax
import jax.numpy as jnp
import pytest
from jax._src.cudnn import fused_attention_stablehlo as fused
from jax.sharding import PartitionSpec as P

from jtrain.kernels.attention.dispatch import AttentionShape, attention_backends, run_passes

SHAPE = AttentionShape(2, 256, 14, 2, 64, jnp.dtype("bfloat16"), documents=9)


def lowered_calls(gpu, passes, monkeypatch):
    """On eight GPUs, each with its own sequences, as in a step."""
    layout = absent.gpus(gpu, 8)
    monkeypatch.setattr(fused, "check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(fused, "check_compute_capability", lambda _: layout.hardware.capability >= (9, 0))
    batch = (8 * SHAPE.batch, SHAPE.length)
    spec = P(layout.batch_sharding.spec[1])
    shaped = functools.partial(jax.ShapeDtypeStruct, sharding=jax.NamedSharding(layout.mesh, spec))
    arrays = [shaped((*batch, heads, SHAPE.head_dim), SHAPE.dtype) for heads in (14, 14, 2, 2)]
    run = functools.partial(run_passes, attention_backends(layout.hardware, SHAPE).load("cudnn"), passes)
    with jax.sharding.use_abstract_mesh(layout.mesh.abstract_mesh):
        traced = jax.jit(layout.per_device(run, spec, spec)).trace(shaped(batch, jnp.int32), *arrays)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("gpu", "kernel", "bounds", "segments"),
    [("a100", "fmhaScaleBiasSoftmax", "2x1x256x256xbf16", 1), ("h100", "fmhaSoftmax", "2x11xi32", 10)],
    ids=["a mask before Hopper", "offsets from Hopper on"],
)
def test_what_is_timed_is_two_forward_calls_and_a_backward_one(gpu, kernel, bounds, segments, monkeypatch):
    calls = re.findall(r"custom_call @__cudnn\$(\w+)(.*)", lowered_calls(gpu, "saved", monkeypatch))
    assert [name for name, _ in calls] == [kernel, kernel, f"{kernel}Backward"]
    for _, call in calls:
        assert f"tensor<{bounds}>" in call and f"max_seg_per_batch\\22: {segments}," in call
