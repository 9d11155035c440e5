"""Against the definition, by plain autodiff on each completion as a sequence of its own."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import support

import jtrain
from jtrain.data.packing import Batch
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.jobs.source import folder_model
from jtrain.kernels.attention.dispatch import load_attention
from jtrain.kernels.gpus import Hardware
from jtrain.models.decoder import ForwardPass
from jtrain.objectives.grpo import Grpo

TEMPERATURE, RATE, NEW_TOKENS, GROUP, WIDTH = 0.7, 0.05, 6, 4, 16


class Recorder:
    """A reward that keeps what it is given. Every third prompt gets one value, and so has no signal."""

    def __init__(self):
        self.rollouts = []

    def __call__(self, prompts, completion_ids):
        rewards = [0.1 if int(p[-1]) % 3 == 0 else ids[0] % 7 for p, ids in zip(prompts, completion_ids, strict=True)]
        self.rollouts.append((prompts, completion_ids, rewards))
        return rewards


@pytest.fixture(scope="module")
def stopping(tmp_path_factory):
    """A model with so many stop tokens that its completions differ in length."""
    return support.write_model(tmp_path_factory.mktemp("stopping"), eos_token_id=list(range(200, 256)))


def log_probs(spec, weights, ids_bt):
    model, batch = spec.model(weights), Batch(ids_bt, np.indices(ids_bt.shape)[1], None, None)
    forward = ForwardPass(load_attention("xla", Hardware("cpu", None)), jnp.dtype("float32"), head_chunk=0)
    logits = model.head(forward.dtype).logits(forward.hidden_states(model, batch)).reshape(*ids_bt.shape, -1)
    whole = jax.nn.log_softmax(logits[:, :-1] / TEMPERATURE)
    return jnp.take_along_axis(whole, ids_bt[:, 1:, None], 2)[..., 0], -jnp.sum(jnp.exp(whole) * whole, 2)


def expected_run(folder, rollout, loss="dapo", beta=0, ratio="token", scale_rewards="group"):
    """The loss, the gradient's norm and the scalars of two steps of plain SGD."""
    model = folder_model(str(folder), {})
    weights, (prompts, completions, rewards) = model.load(model.local_layout()), rollout
    ids, mask = np.zeros((2, len(prompts), WIDTH), np.int32)
    for row, (prompt, completion) in enumerate(zip(map(byte_tokenizer().encode, prompts), completions, strict=True)):
        ids[row, : len(prompt + completion)], mask[row, len(prompt) : len(prompt + completion)] = prompt + completion, 1
    mask, rewards = mask[:, 1:], np.reshape(rewards, (-1, GROUP))
    deviation = {"group": rewards.std(1, ddof=1, keepdims=True), "batch": rewards.std(ddof=1), "none": 1 - 1e-4}
    advantages = ((rewards - rewards.mean(1, keepdims=True)) / (deviation[scale_rewards] + 1e-4)).reshape(-1, 1)
    first, lengths = log_probs(model.spec, weights, ids)[0], mask.sum(1, keepdims=True)

    def objective(weights):
        now, entropy = log_probs(model.spec, weights, ids)
        log_ratio = now - first
        p = jnp.exp(log_ratio if ratio == "token" else (log_ratio * mask).sum(1, keepdims=True) / lengths)
        kl = (jnp.exp(-log_ratio) + log_ratio - 1) * jnp.exp(log_ratio)
        each = (-jnp.minimum(p * advantages, p.clip(0.95, 1.1) * advantages) + beta * kl) * mask
        divisors = {"dapo": mask.sum(), "grpo": lengths * len(ids), "dr_grpo": len(ids) * NEW_TOKENS}
        clipped = ((p < 0.95) & (advantages < 0)) | ((p > 1.1) & (advantages > 0))
        scalars = {"clip_ratio/region_mean": clipped.mean(where=mask > 0) if ratio == "token" else clipped.mean()}
        scalars |= {"kl": kl.mean(where=mask > 0), "entropy": entropy.mean(where=mask > 0)} if beta else {}
        return (each / divisors[loss]).sum(), scalars

    step = jax.jit(jax.value_and_grad(objective, has_aux=True))
    for _ in range(2):
        (value, scalars), gradient = step(weights)
        weights = jax.tree.map(lambda x, dx: x - RATE * dx, weights, gradient)
        yield (
            float(value),
            float(np.sqrt(sum(np.square(x).sum() for x in gradient.values()))),
            jax.tree.map(float, scalars),
        )


@pytest.mark.parametrize(
    ("keys", "shape"),
    [
        ({}, {"data__seq_len": 64}),
        (
            {"loss": "grpo", "ratio": "sequence", "scale_rewards": "batch"},
            {"data__seq_len": 22, "data__packing": False},
        ),
        ({"loss": "dr_grpo", "beta": 0.5, "scale_rewards": "none"}, {"kernels__attention": "pallas"}),
    ],
    ids=["dapo", "gspo in split groups", "dr_grpo with kl"],
)
def test_two_iterations_are_the_definitions(keys, shape, stopping, tmp_path):
    changes = {f"objective__{name}": value for name, value in keys.items()} | shape | support.PLAIN_SGD
    changes |= {"objective__rewards": (), "objective__prompts_per_step": 5, "objective__iterations": 2}
    changes |= {"objective__epsilon": 0.05, "objective__epsilon_high": 0.1, "generation__temperature": TEMPERATURE}
    changes |= {
        "optimizer__eps": 1e-8,
        "optimizer__lr": RATE,
        "training__max_steps": 2,
        "data__val": None,
        "training__shuffle": False,
    }
    jtrain.fit(
        config := support.objective_config("grpo", stopping, tmp_path, **changes), rewards=[reward := Recorder()]
    )
    (rollout,) = reward.rollouts
    lengths, steps = list(map(len, rollout[1])), support.events(config, "step")
    for event, (loss, norm, scalars) in zip(steps, expected_run(stopping, rollout, **keys), strict=True):
        assert (event["loss"], event["grad_norm"]) == pytest.approx((loss, norm), abs=1e-4)
        scalars |= {"reward": np.mean(rollout[2]), "reward_std": np.std(rollout[2], ddof=1)}
        scalars |= {"completions/mean_length": np.mean(lengths), "frac_reward_zero_std": 1 / 5}
        assert {name: event["scalars"][name] for name in scalars} == pytest.approx(scalars, abs=1e-4)
    assert len(set(lengths)) > 2 and steps[1]["scalars"]["clip_ratio/region_mean"] > 0
    with_signal = [length for length, value in zip(lengths, rollout[2], strict=True) if value != 0.1 or "beta" in keys]
    assert steps[0]["targets"] == sum(with_signal)


def test_a_completion_with_no_score_has_no_advantage_and_leaves_its_group_alone():
    rewards = np.array([[1, np.nan, 3], [np.nan] * 3, [2, np.nan, np.nan], [0.1] * 3])
    expected = np.zeros((4, 3))
    expected[0] = np.array([-1, 0, 1]) / (2**0.5 + 1e-4)
    np.testing.assert_allclose(Grpo(1, 1).advantages(rewards), expected, atol=0)
