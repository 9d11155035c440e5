"""The warning before a run that will hardly change its model."""

import re

import pytest
import support

import jtrain
from jtrain.jobs.language import LanguageJob

WARNING = "This run will learn very little."


class Compiling(Exception):
    pass


@pytest.fixture
def before_compiling(monkeypatch, capsys):
    """What a run has said by the time that it compiles, and its number of steps."""

    def stop(job, total_steps, directory, identity):
        raise Compiling(total_steps)

    def before_compiling(config):
        capsys.readouterr()
        with monkeypatch.context() as patch, pytest.raises(Compiling) as stopped:
            patch.setattr(LanguageJob, "compile", stop)
            jtrain.build(config)
        return capsys.readouterr().err, stopped.value.args[0]

    return before_compiling


@pytest.mark.parametrize("accumulation", [1, 2])
def test_short_records_under_loras_defaults_get_remedies_that_work(accumulation, base, tmp_path, before_compiling):
    config = jtrain.default_config()
    config.model.path, config.lora.rank = str(base), 16
    config.data.train = str(support.write_jsonl(tmp_path / "short.jsonl", support.ragged_records(90)))
    config.training.update(output_dir=str(tmp_path / "run"), gradient_accumulation=accumulation)
    said, steps = before_compiling(config)
    assert steps == 1 and said.count(WARNING) == 1
    assert "only 1 step" in said and "90 records fill 2 sequences" in said and "2e-05 is far too low" in said
    remedies = re.findall(r"(?:set|or) (\S+=.*?) \((\d+) steps\)", said)
    assert [change.partition("=")[0] for change, _ in remedies] == [
        "training.epochs",
        "data.packing",
        "data.batch_size",
    ]
    for change, promised in remedies:
        changes = dict(pair.split("=") for pair in change.split(" with "))
        assert before_compiling(support.variant(config, tmp_path / "run", **changes))[1] == int(promised)
    assert "optimizer.lr=0.0002." in said
    assert (
        WARNING not in before_compiling(support.variant(config, tmp_path, training__epochs=10, optimizer__lr=2e-4))[0]
    )


LORA = {"lora__rank": 4, "optimizer__lr": 2e-5}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"training__epochs": 2, "training__max_steps": 500}, "only 6 steps"),
        ({"training__max_steps": 50, "optimizer__lr": 0}, "optimizer.lr is 0"),
        ({"training__max_steps": 50, **LORA}, "far too low for LoRA in 50 steps"),
        ({"training__max_steps": 5000, **LORA, "optimizer__lr": 1e-6}, "1e-06 is far too low"),
        ({"training__max_steps": 20, "training__warmup_steps": 500}, "of 4e-05 instead of 0.001"),
    ],
)
def test_each_way_to_do_nothing_is_named(changes, problem, make_config, before_compiling):
    said, _ = before_compiling(make_config(**changes))
    assert WARNING in said and problem in said and "data.packing" not in said


@pytest.mark.parametrize(
    "changes",
    [
        {"training__max_steps": 1, "training__lr_scheduler": "cosine"},
        {"training__epochs": 4, "optimizer__lr": 1e-5},
        {"training__epochs": 4, **LORA, "optimizer__lr": 1e-4},
        {"training__epochs": 4, **LORA, "lora__lora_plus_ratio": 16},
        {"training__epochs": 4, **LORA, "lora__alpha": 64},
        {"training__max_steps": 5000, **LORA},
        {"training__max_steps": 80, "training__warmup_steps": 100},
    ],
)
def test_an_ordinary_run_is_not_warned(changes, make_config, before_compiling):
    assert WARNING not in before_compiling(make_config(**changes))[0]


@pytest.mark.parametrize("path", sorted((support.ROOT / "configs").glob("*.py")), ids=lambda path: path.stem)
def test_no_shipped_config_is_warned_with_enough_data(path, base, tmp_path, before_compiling):
    config = jtrain.load_config(str(path))
    records = [{"input_ids": [index % 256] * 500} for index in range(700)]
    if config.objective.name in ("dpo", "grpo"):
        records = [{"prompt": "x" * 200, "chosen": f"{index}", "rejected": "no"} for index in range(700)]
    changes = {"data__train": support.write_jsonl(tmp_path / "train.jsonl", records), "data__tokenizer": None}
    changes["objective__teacher"] = config.objective.teacher and base
    changes["evaluation__metrics"] = ""  # there is no validation data here
    if config.model.init == "pretrained":
        changes["model__path"] = base
    else:
        del changes["data__tokenizer"]
    assert WARNING not in before_compiling(support.variant(config, tmp_path / "run", **changes))[0]


@pytest.mark.slow
def test_a_finished_run_is_not_warned_again(make_config, capsys, before_compiling):
    jtrain.fit(config := make_config())
    assert WARNING in capsys.readouterr().err
    assert WARNING not in before_compiling(config)[0]


@pytest.mark.slow
def test_a_run_that_ended_early_is_not_warned_again(make_config, data, capsys, before_compiling):
    config = make_config(data__val=data, optimizer__lr=0, training__patience=1, training__eval_interval=1)
    assert jtrain.fit(config).step == 2 and WARNING in capsys.readouterr().err
    assert WARNING not in before_compiling(config)[0]


@pytest.mark.slow
def test_a_few_steps_added_to_a_decayed_schedule_are_warned(make_config, before_compiling):
    def config(steps, schedule="cosine"):
        return make_config(training__max_steps=steps, training__lr_scheduler=schedule)

    jtrain.fit(config(12))
    assert "1 step at the end of the cosine schedule" in before_compiling(config(13))[0]
    assert WARNING not in before_compiling(config(13, "constant"))[0] + before_compiling(config(24))[0]


def test_a_tabular_model_gets_only_the_remedies_that_it_has(tmp_path, capsys):
    config = jtrain.default_config()
    rows = [{"input": [float(index)], "target": [1.0]} for index in range(20)]
    config.model.mode, config.data.train = "tabular", str(support.write_jsonl(tmp_path / "rows.jsonl", rows))
    config.training.output_dir = str(tmp_path / "run")
    with jtrain.build(config):
        assert "set training.epochs=4 (12 steps), or data.batch_size=2 (10 steps)." in capsys.readouterr().err
