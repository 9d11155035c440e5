"""The HLO reader, on this JAX's text and on that text as a later XLA might change it."""

import re
import types

import jax
import jax.numpy as jnp
import pytest

import jtrain
from jtrain.memory.cost import Rates, kernel_costs
from jtrain.memory.hlo import Collective, Module, UnreadableHlo, collectives

RATES = Rates(lambda matmul: 1, 1, 0)


@pytest.fixture(scope="module")
def text():
    """Three trips of a matmul and an all-reduce."""
    mesh = jax.make_mesh((2,), ("devices",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)
    def run(x):
        return jax.lax.fori_loop(0, 3, lambda _, y: jax.lax.psum(jnp.tanh(y @ x), "devices"), x)

    x = jax.ShapeDtypeStruct((16, 16), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    return jax.jit(run).lower(x).compile().as_text()


def compiled(text):
    return types.SimpleNamespace(as_text=lambda: text)


def test_every_instruction_is_read_with_its_loop(text):
    assert sum(map(len, Module.of(compiled(text)).computations.values())) == len(re.findall(r"%\S+ = ", text))
    assert collectives(compiled(text)) == [Collective("all-reduce", 1, 16 * 16)]
    assert sum(kernel.flops for kernel in kernel_costs(compiled(text), RATES)) == 3 * 2 * 16**3


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("  ROOT %", "  RESULT %", "unknown line, in 'RESULT %"),
        ("ENTRY %", "MAIN %", "outside the computations, in 'MAIN %"),
        ("ENTRY %", "%", "no whole entry"),
        ("= f32[16,16]", "= float32[16,16]", "unknown dtype float32"),
        ("= f32[16,16]", "= f32[<=16,16]", "unknown shape.*<=16"),
        (" all-reduce(%", " all-reduce(@", r"unknown operand.*all-reduce\(@"),
        (" all-reduce(%", " all-reduce(%other", r"unknown operand.*all-reduce\(%other"),
        ("body=", "loop_body=", "unknown computation.*loop_body="),
        ("body=%", "body=%other", "unknown computation.*body=%other"),
    ],
)
def test_unknown_text_is_an_error_that_quotes_it(old, new, cause, text):
    with pytest.raises(UnreadableHlo, match=f"JAX {jax.__version__} .*{cause}"):
        Module.of(compiled(text.replace(old, new)))


def test_a_loop_of_unknown_length_gets_a_warning(text, capsys):
    kernel_costs(compiled(text.replace("known_trip_count", "trips")), RATES)
    assert "loop of unknown length" in capsys.readouterr().err


def test_training_does_not_read_the_text(make_config, monkeypatch):
    monkeypatch.setattr(jax.stages.Compiled, "as_text", lambda self: pytest.fail("a new XLA could stop every run"))
    jtrain.fit(make_config(training__max_steps=1))
