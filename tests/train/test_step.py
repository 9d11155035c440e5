"""A step on its own: with no files, no data set and no run directory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import jtrain
from jtrain.data.packing import NO_TARGET
from jtrain.parallel.layout import Layout
from jtrain.train.gradients import require_jax_internals


def test_a_step_is_plain_gradient_descent_on_the_mean_cross_entropy():
    built = support.step_builder(Layout.local(), training__gradient_accumulation=2, **support.PLAIN_SGD)
    weights, batch = support.step_inputs(built)

    def mean_loss(weights):
        log_probs = support.plain_log_probs(built.spec, weights, batch)
        return -jnp.mean(log_probs, where=batch.targets != NO_TARGET)

    loss, gradient = jax.jit(jax.value_and_grad(mean_loss))(weights)
    change, metrics = support.take_step(built, weights, batch)
    assert metrics.loss == pytest.approx(float(loss), abs=1e-5) and metrics.targets == np.sum(
        batch.targets != NO_TARGET
    )
    support.assert_same_tensors(change, gradient, atol=1e-6)


class Ignoring:
    """A pull-back that takes `with_refs` and `args_res`, and does nothing with one of them."""

    def __init__(self, pull_back, ignored):
        self._pull_back, self._ignored = pull_back, ignored
        self.args_res = [None] if ignored == "args_res" else pull_back.args_res

    def __call__(self, cotangent):
        return self._pull_back(cotangent)

    def with_refs(self, *refs):
        return self if self._ignored == "with_refs" else self._pull_back.with_refs(*refs)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda pull_back: pull_back.__call__, "with_refs"),
        (lambda pull_back: Ignoring(pull_back, "with_refs"), "with_refs"),
        (lambda pull_back: Ignoring(pull_back, "args_res"), "args_res"),
    ],
    ids=["gone", "adds nothing", "keeps its residual"],
)
def test_a_jax_whose_vjp_has_changed_is_refused(change, name, monkeypatch):
    vjp = jax.vjp
    monkeypatch.setattr(jax, "vjp", lambda *arguments: (None, change(vjp(*arguments)[1])))
    require_jax_internals.cache_clear()
    with pytest.raises(jtrain.TrainingError, match=f"`{name}`.*JAX {jax.__version__}"):
        support.step_builder(Layout.local(), sharding__zero_stage=3).step.compile()
