import jax.numpy as jnp
import pytest

from jtrain.kernels.decode.dispatch import Heads, check_decode, decode_backends, load_decode
from jtrain.kernels.dispatch import KernelMismatch
from jtrain.kernels.gpus import Hardware

CPU = Hardware("cpu", None)


@pytest.mark.parametrize("backend", ["xla", "pallas"])
@pytest.mark.parametrize("heads", [(6, 2, 16, "float32"), (2, 2, 64, "bfloat16"), (17, 1, 32, "float16")], ids=str)
def test_a_backend_matches_the_reference(backend, heads):
    check_decode(load_decode(backend, CPU), Heads(*heads[:3], jnp.dtype(heads[3])))


@pytest.mark.parametrize(
    "fault", [(0, 0, 1), (-1, 0, 0), (0, 9999, 0)], ids=["one key too many", "another layer", "no window"]
)
def test_the_check_finds_a_wrong_kernel(fault):
    def wrong(q, k, v, layer, starts, lengths):
        return load_decode("xla", CPU)(q, k, v, layer + fault[0], (starts - fault[1]).clip(0), lengths + fault[2])

    with pytest.raises(KernelMismatch):
        check_decode(wrong, Heads(4, 2, 16, jnp.dtype("float32")))


def test_pallas_reads_nothing_beyond_a_slots_own_visible_blocks():
    lengths, cache = jnp.array([64, 512]), jnp.ones((2, 2, 1, 512, 16))
    cache = cache.at[1, 0, :, 64:].set(jnp.nan).at[0].set(jnp.nan).at[1, 1, :, :128].set(jnp.nan)
    out = load_decode("pallas", CPU)(jnp.ones((2, 1, 2, 16)), cache, cache, jnp.int32(1), jnp.array([0, 130]), lengths)
    assert jnp.allclose(out, 1)


def test_a_head_size_that_is_no_tile_gets_xla():
    assert decode_backends(CPU, Heads(4, 2, 96, jnp.dtype("bfloat16"))).names == ("xla",)
