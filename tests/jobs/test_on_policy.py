"""Runs that sample: resuming, rewards, guards, and what the user is shown."""

import json

import numpy as np
import pytest
import support

import jtrain
from jtrain.errors import UserError
from jtrain.jobs.language import LanguageJob
from jtrain.main import main
from jtrain.sampling.sampler import Sampler


@pytest.fixture
def grpo(base, tmp_path):
    usual = {"data__val": None, "objective__rewards": ()}
    return lambda run="a", **changes: support.objective_config("grpo", base, tmp_path / run, **usual | changes)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 6])
def test_a_resume_gives_the_same_bits_even_between_two_iterations(stop, grpo):
    """The ten prompts make an epoch of six steps."""
    changes = {"objective__iterations": 2, "objective__beta": 0.1, "lora__rank": 4, "lora__dropout": 0.1}
    changes |= {"objective__prompts_per_step": 4, "training__max_steps": 8}
    unbroken, broken = (grpo(run, objective__rewards=f"{support.__file__}:low_tokens", **changes) for run in "ab")
    jtrain.fit(unbroken)
    support.train_until(broken, stop)
    jtrain.fit(broken)
    assert support.logged(broken, "scalars") == support.logged(unbroken, "scalars")
    assert support.logged(broken, "epoch") == [1] * 6 + [2] * 2
    support.assert_same_tensors(support.final_tensors(broken), support.final_tensors(unbroken))


@pytest.mark.slow
def test_it_samples_from_the_weights_that_train_and_so_learns(grpo):
    config = grpo(training__max_steps=40, optimizer__lr=3e-3, objective__generations=8)
    result = jtrain.fit(config, rewards=[support.low_tokens], val=support.questions(3))
    rewards = [scalars["reward"] for scalars in support.logged(config, "scalars")]
    assert np.mean(rewards[:5]) < 0.9 and np.mean(rewards[-5:]) > 1.3
    assert result.val_loss == -result.metrics["low_tokens"]["mean"] == -1.5


@pytest.mark.slow
def test_noise_around_zero_alarms_no_guard(grpo):
    """Its signal is rare, so that most gradients are 0."""
    random = np.random.default_rng(0)
    config = grpo(training__max_steps=80, objective__iterations=2)
    jtrain.fit(config, rewards=[lambda completions: (random.random(len(completions)) < 0.03).tolist()])
    totals = support.events(config, "complete")[0]["guards"]
    assert totals.pop("rate_factor") == 1 and not any(totals.values())
    assert 0 < np.count_nonzero(support.logged(config, "grad_norm")) < 40


def test_rewards_that_never_differ_cost_no_backward_pass_and_get_a_warning(grpo, base, monkeypatch, capsys):
    run_step, micro_batches = LanguageJob._run_step, []
    monkeypatch.setattr(
        LanguageJob, "_run_step", lambda *given: micro_batches.append(given[2].micro_batches) or run_step(*given)
    )

    def constant(completions):
        return [0.1] * len(completions)

    jtrain.fit(config := grpo(), rewards=[constant])
    assert micro_batches == [0] * 3 and "constant never differed within a group" in capsys.readouterr().err
    assert all(4 < scalars["entropy"] < 6.5 for scalars in support.logged(config, "scalars"))
    support.assert_same_tensors(support.final_tensors(config), support.read_tensors(base))


def test_a_run_whose_answers_get_no_score_still_ends_with_its_model(grpo, capsys):
    config, rewards = grpo(training__max_steps=1), [lambda completions: [None] * len(completions)]
    result = jtrain.fit(config, val=support.questions(2), rewards=rewards)
    assert (result.status, result.val_loss) == ("complete", 0) and "returned None for every" in capsys.readouterr().err


def test_a_reward_that_fails_leaves_the_run_saved_and_the_mended_one_goes_on(grpo):
    def failing(completion_ids, trainer_state):
        return support.low_tokens(completion_ids) if trainer_state.global_step < 2 else 1 / 0

    with pytest.raises(UserError, match=r"(?s)failing failed on .*line \d+.*ZeroDivisionError.*saved at step 2"):
        jtrain.fit(broken := grpo("broken"), rewards=[failing])
    for config in (broken, unbroken := grpo()):
        jtrain.fit(config, rewards=[support.low_tokens])
    assert support.events(broken, "resume")[0]["step"] == 2
    support.assert_same_tensors(support.final_tensors(broken), support.final_tensors(unbroken))


def test_rewards_get_what_trl_gives_and_the_log_monitor_and_report_show_them(grpo, tmp_path, capsys):
    async def trls(prompts, completions, completion_ids, level, **others):
        assert prompts[0] == [{"role": "user", "content": "<b>Hi"}] and completions[0][0]["role"] == "assistant"
        others["log_metric"]("steps_done", others["trainer_state"].global_step)
        others["log_extra"]("seen", ["<i>yes"] * len(level))
        return [
            None if at == 0 else value * ids[0]
            for at, (value, ids) in enumerate(zip(level, completion_ids, strict=True))
        ]

    config = grpo(objective__reward_weights="0.5, -2", data__chat_template="chatml", data__seq_len=64)
    records = [{"prompt": [{"role": "user", "content": "<b>Hi"}], "level": 2}] * 2
    folder = jtrain.fit(config, train=records, rewards=[trls, support.low_tokens]).output_dir
    scalars, shown = support.logged(config, "scalars")[2], support.events(config, "completions")
    assert scalars["reward"] == pytest.approx(
        scalars["rewards/trls/mean"] * 7 / 16 - 2 * scalars["rewards/low_tokens/mean"]
    )
    assert scalars["steps_done"] == 2 and [event["step"] for event in shown] == [1, 3]
    assert len({each["completion"] for each in shown[0]["completions"]}) == 8
    assert "reward " in capsys.readouterr().out

    assert main(["monitor", str(folder), "--once"]) == main(["report", str(folder), f"--output={tmp_path}/r.html"]) == 0
    screen, page = capsys.readouterr().out, (tmp_path / "r.html").read_text()
    assert all(text in screen for text in ("reward", "completions/mean_length", "<b>Hi"))
    assert all(text in page for text in ("Some completions of step 3", "&lt;b&gt;Hi", "&lt;i&gt;yes", "Mean length"))


def test_a_reward_gets_every_column_in_every_step_and_odd_prompts_get_warnings(grpo, capsys):
    records, seen = [{"prompt": "a", "answer": 1}, {"prompt": "<|im_start|>", "tests": [1]}], []

    def noting(tests):
        seen.extend(tests)
        return [0] * len(tests)

    changes = {"objective__prompts_per_step": 1, "training__max_steps": 2, "data__chat_template": "chatml"}
    jtrain.fit(grpo(data__seq_len=64, **changes), train=records, rewards=["final_number", noting])
    warnings = capsys.readouterr().err
    assert seen.count(None) == seen.count([1]) == 4
    assert "1 training records have no reply that final_number" in warnings and "chat_template=none" in warnings


@pytest.mark.slow
def test_a_finished_run_refuses_other_rewards_and_knows_those_given_in_python(grpo, capsys):
    config, records = grpo(training__max_steps=1), [{"prompt": "a", "answer": "1", "level": 1}]
    usual = {"train": records, "val": records, "rewards": ["contains", support.low_tokens]}
    result = jtrain.fit(config, **usual)
    assert jtrain.fit(config, **usual).val_loss == result.val_loss
    for change in ({"rewards": ["contains"]}, {"train": [records[0] | {"level": 2}]}):
        with pytest.raises(UserError, match="trained with other rewards"):
            jtrain.fit(config, **usual | change)
    model = jtrain.load(result.output_dir)
    assert np.isnan(model.evaluate().loss) and "all of the rewards: contains, low_tokens" in capsys.readouterr().err
    assert model.evaluate(metrics=[support.low_tokens]).loss == result.val_loss


def test_no_rollout_is_sized_by_the_memory_that_happens_to_be_free_or_compiled_twice(grpo, monkeypatch):
    monkeypatch.setattr(Sampler, "_bounds_of", None)
    with jtrain.build(grpo(objective__prompts_per_step=4), rewards=[support.low_tokens]) as trainer:
        assert len(list(trainer.steps())) == 3
        assert trainer._job._answerer.sampler.programs.decode._cache_size() == 1


def test_prompts_without_room_are_left_out_and_counted(grpo, capsys):
    records = [{"prompt": "x" * length} for length in (5, 28, 32, 900)]
    prepared = jtrain.prepare(grpo(), train=records)["train"]
    assert prepared["records"] == 2 and list(prepared["sources"][0]["dropped"].values()) == [2]
    with pytest.raises(UserError, match=r"line 5: the record's prompt is empty.*data\.skip_bad_records"):
        jtrain.prepare(grpo(), train=[*records, {"prompt": ""}])
    jtrain.fit(config := grpo(training__max_steps=1), train=records, rewards=[support.low_tokens])
    warnings = capsys.readouterr().err
    assert "left out 2 records that are too long" in warnings and "1 prompts leave room for fewer" in warnings
    assert support.logged(config, "scalars")[0]["completions/mean_length"] == (6 + 4) / 2


@pytest.mark.slow
def test_mixtures_curricula_and_a_validation_share_take_prompts(grpo, tmp_path):
    files = [support.write_jsonl(tmp_path / f"{x}.jsonl", [{"prompt": f"{x}{n}"} for n in range(6)]) for x in "xy"]
    stages, seen = [{"data": str(files[0]), "until_step": 2}, {"data": str(files[1])}], []

    def noting(prompts, completion_ids):
        seen.append("".join(prompts))
        return support.low_tokens(completion_ids)

    usual = {"data__train": None, "objective__iterations": 2, "training__max_steps": 4}
    jtrain.fit(config := grpo(training__curriculum=stages, **usual), rewards=[noting])
    assert [set(text) & {"x", "y"} for text in seen] == [{"x"}, {"y"}]
    assert [event["step"] for event in support.events(config, "curriculum_transition")] == [3]
    mixed = jtrain.prepare(grpo("b", data__mixture=[{"data": str(x)} for x in files], data__val_fraction=0.3, **usual))
    assert mixed["train"]["records"] + mixed["val"]["records"] == 12 and len(mixed["val"]["sources"]) == 2


def test_eval_runs_a_stored_reward_only_when_it_is_named(base, tmp_path, capsys):
    result = jtrain.fit(config := support.objective_config("grpo", base, tmp_path, training__max_steps=1))
    capsys.readouterr()
    assert main(["eval", str(result.output_dir), "--json"]) == 0
    shown = capsys.readouterr()
    assert "only if you name it" in shown.err and json.loads(shown.out)["loss"] is None
    for flag in ("--metrics", "--config.objective.rewards"):
        assert main(["eval", str(result.output_dir), f"{flag}={config.objective.rewards[0]}", "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["loss"] == result.val_loss


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective__rewards": ()}, "needs objective.rewards"),
        ({"objective__reward_weights": [1, 2]}, "2 weights, for low_tokens"),
        ({"objective__reward_weights": "heavy"}, "must be a list of numbers"),
        ({"objective__rewards": "exact_match"}, "no record has one"),
        ({"objective__gamma": 1}, "objective.gamma is a key of simpo, and objective.name is grpo"),
        ({"objective__name": "sft"}, "objective.rewards is a key of grpo"),
        ({"objective__loss": "ipo"}, "Choose from: dapo"),
        ({"objective__reference": "other"}, "without a KL penalty"),
        ({"generation__temperature": 0}, "greedy decoding gives one"),
        ({"guards__zclip_z": 3}, "guards.zclip_z has no effect"),
        ({"training__z_loss": 0.1}, "training.z_loss has no effect"),
        ({"data__train": "TEXTS"}, "suits objective.name=sft"),
    ],
)
def test_mistakes_are_refused_by_name(changes, message, base, tmp_path):
    texts = support.write_jsonl(tmp_path / "texts.jsonl", [{"text": "Once"}])
    changes = {name: texts if value == "TEXTS" else value for name, value in changes.items()}
    with pytest.raises(UserError, match=message):
        jtrain.fit(support.objective_config("grpo", base, tmp_path, **changes))
