import absent
import jax.numpy as jnp
import pytest
import support

import jtrain
from jtrain.jobs.language_step import fastest_that_fits


def test_a_users_loss_needs_no_more_memory_than_the_built_in_one():
    """The whole logits would add 2.3 GiB."""

    def peak_bytes(loss):
        return fastest_that_fits(absent.step_builder(absent.gpus("l4"), loss=loss, data__batch_size=8)).peak_bytes

    assert peak_bytes(lambda log_probs, batch: -((1 - jnp.exp(log_probs)) ** 2) * log_probs) < 1.02 * peak_bytes(None)


@pytest.mark.parametrize("name", ["dpo", "grpo"])
def test_no_objective_holds_the_whole_logits(name):
    """In full training the reference is 0.9 GiB more. The whole logits would add 2.3 GiB."""

    def peak_bytes(**changes):
        usual = {"data__batch_size": 8, "generation__max_new_tokens": 64}
        return fastest_that_fits(absent.step_builder(absent.gpus("h100"), **usual | changes)).peak_bytes

    assert peak_bytes(objective__name=name, objective__beta=0.1) < peak_bytes() + 1.1 * 2**30


def test_packed_pairs_equal_unpacked_ones_in_mosaics_interpreter(base, tmp_path):
    usual = {"training__mixed_precision": "fp16", "memory__remat": "none", "memory__offload": "none"}
    usual |= {"objective__name": "simpo", "objective__beta": 2, "training__max_steps": 1, "data__seq_len": 128}
    shapes = {"mosaic": {"data__packing": True, "data__batch_size": 1}, "xla": {"data__batch_size": 6}}
    steps = []
    for backend, shape in shapes.items():
        config = support.make_config(base, "unused", tmp_path / backend, kernels__attention=backend, **usual | shape)
        jtrain.fit(config, train=support.token_pairs(6))
        steps += [
            [event[name] for name in ("loss", "grad_norm", "targets")] for event in support.events(config, "step")
        ]
    assert steps[0] == pytest.approx(steps[1], rel=5e-3)
