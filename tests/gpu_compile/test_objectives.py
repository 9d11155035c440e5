import absent
import jax.numpy as jnp

from jtrain.jobs.language_step import fastest_that_fits


def test_a_users_loss_needs_no_more_memory_than_the_built_in_one():
    """The whole logits would add 2.3 GiB."""

    def peak_bytes(loss):
        return fastest_that_fits(absent.step_builder(absent.gpus("l4"), loss=loss, data__batch_size=8)).peak_bytes

    assert peak_bytes(lambda log_probs, batch: -((1 - jnp.exp(log_probs)) ** 2) * log_probs) < 1.02 * peak_bytes(None)
