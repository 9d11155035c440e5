import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jtrain.kernels.dispatch import KernelMismatch
from jtrain.kernels.experts.dispatch import ExpertsShape, check_experts, load_experts
from jtrain.kernels.experts.groups import Groups, tiling
from jtrain.kernels.experts.matmul import grouped_matmul
from jtrain.kernels.experts.xla import XlaExperts
from jtrain.kernels.gpus import Hardware

CPU = Hardware("cpu", None)
BACKENDS = {"xla": load_experts("xla", CPU), "xla, as on a GPU": XlaExperts(5), "pallas": load_experts("pallas", CPU)}
EXPERTS, TOKENS = 6, 50
ROUTINGS = {
    "random": np.random.default_rng(0).random((TOKENS, EXPERTS)).argsort()[:, :2],
    "all to two": np.tile([5, 1], (TOKENS, 1)),
    "the most padding": np.array([[0, 1]] * 17 + [[2, 3]] * 17 + [[4, 5]] * 1 + [[EXPERTS] * 2] * 15),
    "no token": np.full((TOKENS, 2), EXPERTS),
}


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_token_gets_the_sum_of_its_own_experts_products(backend):
    random = np.random.default_rng(0)
    shapes = (TOKENS, 24), (EXPERTS, 40, 24), (TOKENS, 2), (TOKENS, 40)
    *inputs, d_y = (random.standard_normal(shape, np.float32) for shape in shapes)

    @jax.jit
    def run_both(experts_nk):
        def grouped(x, weight, shares):
            groups = Groups.of(experts_nk, EXPERTS)
            return groups.summed(
                grouped_matmul(BACKENDS[backend], groups.spread(x), weight, groups) * groups.spread_picks(shares)
            )

        def plain(x, weight, shares):
            return jnp.einsum("ni,eoi,nke,nk->no", x, weight, jax.nn.one_hot(experts_nk, EXPERTS), shares)

        return [(y, *pull_back(d_y)) for y, pull_back in (jax.vjp(function, *inputs) for function in (grouped, plain))]

    for name, experts_nk in ROUTINGS.items():
        for actual, expected in zip(*run_both(experts_nk), strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4, err_msg=name)


@pytest.mark.parametrize("backend", ["xla, as on a GPU", "pallas"])
@pytest.mark.parametrize(("rows", "dtype"), [(32, "float32"), (128, "bfloat16")])
def test_the_start_up_check_passes_on_nf4_in_a_stack(backend, rows, dtype):
    check_experts(BACKENDS[backend], ExpertsShape(((128, 192),), (rows,), jnp.dtype(dtype), is_quantised=True))


def test_the_check_finds_a_kernel_that_reads_another_layer():
    @dataclasses.dataclass(frozen=True)
    class Wrong(XlaExperts):
        def product(self, x, matrices, groups, transposed):
            return super().product(x, matrices._replace(first=0), groups, transposed)

    with pytest.raises(KernelMismatch, match="its frozen"):
        check_experts(Wrong(1), ExpertsShape(((16, 16),), (16,), jnp.dtype("float32"), is_quantised=False))


@pytest.mark.parametrize("seed", range(30))
def test_no_routing_needs_more_tiles_than_there_are(seed):
    random = np.random.default_rng(seed)
    experts, tokens = int(random.integers(1, 200)), int(random.integers(1, 3 if seed % 3 else 3000))
    tiles, rows = tiling(tokens, 1, experts)
    counts = np.zeros(experts, int)
    counts[: min(tokens, experts)] = 1  # each begins a tile, and so does every further `rows` tokens
    counts[0] += tokens - counts.sum()
    assert np.ceil(counts / rows).sum() == tiles
