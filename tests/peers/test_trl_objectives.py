"""Five steps of each objective against TRL's trainers, in fp32 and on the same tokens."""

import itertools

import datasets
import numpy as np
import peer
import pytest
import support
import transformers
import trl
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

import jtrain

STEPS, RATE, SIZE = 5, 1e-3, 4
WORDS = ["the", "of", "and", "a", "to", "in", "is", "you", "that", "it", "he", "was", "for", "on", "are", "with"]
OURS = {"data__chat_template": "none", "training__shuffle": False, "training__max_steps": STEPS, "optimizer__eps": 1e-5}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return peer.write_model(tmp_path_factory.mktemp("model"))


def text(random, most):
    return "".join(f" {word}" for word in random.choice(WORDS, random.integers(1, most)))


def train(trainer, config, folder, records, options, **inputs):
    """Returns the trainer, and its log of each step."""
    usual = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none", "logging_steps": 1}
    usual |= {"learning_rate": RATE, "adam_epsilon": 1e-5, "lr_scheduler_type": "constant", "max_steps": STEPS}
    usual |= {"save_strategy": "no", "per_device_train_batch_size": SIZE}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    arguments, dataset = config(str(folder.parent / "trl"), **usual | options), datasets.Dataset.from_list(records)
    made = trainer(model=peer.load(folder), args=arguments, train_dataset=dataset, processing_class=tokenizer, **inputs)
    made.train()
    return made, made.state.log_history[:STEPS]


PREFERENCES = {
    "sigmoid": ({"name": "dpo"}, {}),
    "hinge": ({"name": "dpo", "loss": "hinge", "beta": 0.5}, {"loss_type": "hinge", "beta": 0.5}),
    "ipo": ({"name": "dpo", "loss": "ipo"}, {"loss_type": "ipo"}),
    "robust": (
        {"name": "dpo", "loss": "robust", "label_smoothing": 0.1},
        {"loss_type": "robust", "label_smoothing": 0.1},
    ),
    "with sft": ({"name": "dpo", "sft_weight": 0.5}, {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.5]}),
    "simpo": ({"name": "simpo"}, {"loss_type": "simpo", "cpo_alpha": 0}),
    "simpo with sft": ({"name": "simpo", "beta": 2, "sft_weight": 1}, {"loss_type": "simpo", "beta": 2}),
    "orpo": ({"name": "orpo"}, {}),
}


@pytest.mark.parametrize("case", PREFERENCES)
def test_preferences(case, model, tmp_path):
    """Each step has all pairs, so that neither trainer's order matters. Ours are packed, in two micro-batches."""
    (ours, theirs), random = PREFERENCES[case], np.random.default_rng(0)
    records = [{"prompt": text(random, 6), "chosen": text(random, 5), "rejected": text(random, 5)} for _ in range(SIZE)]
    changes = OURS | {f"objective__{name}": value for name, value in ours.items()} | {"data__packing": True}
    changes |= {"data__seq_len": 64, "data__batch_size": 2, "training__gradient_accumulation": 2}
    jtrain.fit(config := support.make_config(model, "unused", tmp_path, **changes), train=records)
    kinds = {
        "dpo": (trl.DPOTrainer, trl.DPOConfig),
        "simpo": (CPOTrainer, CPOConfig),
        "orpo": (ORPOTrainer, ORPOConfig),
    }
    inputs = {"ref_model": peer.load(model)} if ours["name"] == "dpo" else {}
    _, log = train(*kinds[ours["name"]], model, records, theirs, **inputs)
    assert support.logged(config) == pytest.approx([step["loss"] for step in log], abs=1e-4)
    assert log[0]["loss"] - log[-1]["loss"] > 0.01
    for scalars, step in zip(support.logged(config, "scalars")[1:], log[1:], strict=True):
        names = [name for name in scalars if name.startswith(("rewards/", "logps/"))]
        assert len(names) == 6 and [scalars[x] for x in names] == pytest.approx([step[x] for x in names], abs=1e-3)


@pytest.mark.parametrize(("beta", "temperature"), [(0, 1), (1, 1), (0.4, 2)])
def test_distillation(beta, temperature, model, tmp_path):
    teacher, random = peer.write_model(tmp_path / "teacher", hidden_size=128), np.random.default_rng(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    records = [{"prompt": text(random, 6), "completion": text(random, 5)} for _ in range(SIZE)]
    changes = OURS | {"objective__name": "distill", "objective__teacher": teacher, "objective__beta": beta}
    config = support.make_config(
        model, "unused", tmp_path / "run", objective__temperature=temperature, data__seq_len=64, **changes
    )
    jtrain.fit(config, train=records)

    class OnFixedReplies(trl.DistillationTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            replies = {record["prompt"]: record["completion"] + tokenizer.eos_token for record in records}
            return [tokenizer.encode(replies[tokenizer.decode(ids)]) for ids in prompt_ids]

    prompts, options = [{"prompt": x["prompt"]} for x in records], {"beta": beta, "temperature": temperature}
    _, log = train(OnFixedReplies, trl.DistillationConfig, model, prompts, options, teacher_model=peer.load(teacher))
    assert support.logged(config) == pytest.approx([step["loss"] for step in log], abs=1e-4)
    assert log[0]["loss"] - log[-1]["loss"] > 0.01


GRPO = {
    "defaults": ({}, {}),
    "kl and two iterations": ({"beta": 0.2, "iterations": 2}, {"beta": 0.2, "num_iterations": 2}),
    "grpo": ({"loss": "grpo", "scale_rewards": "batch"}, {"loss_type": "grpo", "scale_rewards": "batch"}),
    "dr_grpo": (
        {"loss": "dr_grpo", "scale_rewards": "none", "iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1},
        {"loss_type": "dr_grpo", "scale_rewards": "none", "num_iterations": 2, "epsilon": 0.05, "epsilon_high": 0.1},
    ),
    "gspo": (
        {"loss": "grpo", "ratio": "sequence", "iterations": 3, "beta": 0.1},
        {"loss_type": "grpo", "importance_sampling_level": "sequence", "num_iterations": 3, "beta": 0.1},
    ),
}


@pytest.mark.parametrize("case", GRPO)
def test_grpo_on_our_completions(case, tmp_path):
    """The reward is one function for both. It leaves out some completions, and gives one prompt no signal."""
    model = peer.write_model(tmp_path / "model", eos_token_id=list(range(230, 256)))
    (ours, theirs), records, sampled = GRPO[case], support.questions(9), []

    def reward(prompts, completion_ids, **_):
        pairs = zip(prompts, completion_ids, strict=True)
        return [None if ids[0] % 9 == 0 else 1.0 if prompt[-1] in "04" else float(ids[-1] % 5) for prompt, ids in pairs]

    def noting(completion_ids):
        sampled.append(completion_ids)
        return [None] * len(completion_ids)

    changes = OURS | {f"objective__{name}": value for name, value in ours.items()} | {"objective__name": "grpo"}
    changes |= {"objective__generations": SIZE, "objective__prompts_per_step": 3, "data__packing": True}
    changes |= {"generation__max_new_tokens": 8, "generation__temperature": 0.8, "data__seq_len": 40}
    jtrain.fit(
        config := support.make_config(model, "unused", tmp_path / "run", **changes),
        train=records,
        rewards=[reward, noting],
    )

    def replay(prompts, trainer):
        ids = sampled[trainer.state.global_step // ours.get("iterations", 1)]
        return {"prompt_ids": trainer.processing_class(prompts).input_ids, "completion_ids": ids, "logprobs": None}

    options = theirs | {"num_generations": SIZE, "per_device_train_batch_size": 3 * SIZE, "shuffle_dataset": False}
    options |= {"max_completion_length": 8, "temperature": 0.8}
    trainer, log = train(
        trl.GRPOTrainer, trl.GRPOConfig, model, records, options, reward_funcs=reward, rollout_func=replay
    )
    assert len(set(map(len, itertools.chain(*sampled)))) > 3
    assert support.logged(config) == pytest.approx([step["loss"] for step in log], abs=1e-4)
    for scalars, step in zip(support.logged(config, "scalars"), log, strict=True):
        names = {"reward", "reward_std", "rewards/reward/mean", "completions/mean_length", "clip_ratio/region_mean"}
        names = (names | ({"kl", "entropy"} if "beta" in ours else set())) & step.keys()
        assert {x: scalars[x] for x in names} == pytest.approx({x: step[x] for x in names}, abs=1e-4)
    trained, first = support.final_tensors(config), support.read_tensors(model)
    support.assert_same_tensors(
        trained, {name: trainer.model.state_dict()[name].numpy() for name in trained}, atol=2e-5
    )
    assert max(np.abs(trained[name] - first[name]).max() for name in first) > 2e-3


def test_trls_own_reward_functions_run_unchanged(model, tmp_path):
    from trl.rewards import get_soft_overlong_punishment, think_format_reward

    changes = {
        "objective__name": "grpo",
        "training__max_steps": 1,
        "generation__max_new_tokens": 8,
        "data__seq_len": 64,
    }
    config = support.make_config(model, "unused", tmp_path, data__chat_template="chatml", **changes)
    rewards = [think_format_reward, get_soft_overlong_punishment(max_completion_len=10, soft_punish_cache=4)]
    jtrain.fit(config, train=[{"prompt": support.chat("Hi")["messages"]}], rewards=rewards)
    (scalars,) = support.logged(config, "scalars")
    assert scalars["rewards/think_format_reward/mean"] == 0 and -0.5 <= scalars["reward"] < -0.3
