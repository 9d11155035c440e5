"""Metrics at each validation, and what the commands and the Python API make of such a run."""

import json
import shutil
from pathlib import Path

import numpy as np
import numpy_model
import pytest
import support
from support import events, flags, variant

import jtrain
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.main import main

RECORDS = [{"prompt": f"{n}", "completion": "ok" if n < 10 else "<b>", "level": n} for n in range(12)]
SCORERS = """
import pathlib
pathlib.Path(__file__).with_suffix(".ran").touch()
def short(completions, **rest):
    print("a scorer may print")
    return [len(text) <= 3 for text in completions]
"""


@pytest.fixture(scope="module")
def trained(base, tmp_path_factory):
    """It learns to say ok, which is right for 10 of the 12."""
    folder = tmp_path_factory.mktemp("metrics")
    (folder / "scorers.py").write_text(SCORERS)
    train, val = (
        support.write_jsonl(folder / name, x) for name, x in (("t.jsonl", RECORDS[:10]), ("v.jsonl", RECORDS))
    )
    changes = {"data__val": val, "optimizer__lr": 1e-2, "training__max_steps": 30, "generation__max_new_tokens": 5}
    changes |= {"training__save_interval": 15, "training__keep_interval": 15}
    changes |= {"evaluation__metrics": f"exact_match,{folder}/scorers.py:short", "evaluation__best": "exact_match"}
    jtrain.fit(config := support.make_config(base, train, folder / "run", **changes))
    return config


def evaluated(capsys, *arguments):
    capsys.readouterr()
    assert main(["eval", *map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_a_run_ends_with_before_and_after(trained, capsys):
    first, _, last = events(trained, "eval")
    assert [each["metrics"]["exact_match"]["mean"] for each in (first, last)] == [0, 10 / 12]
    assert last["metrics"]["short"]["mean"] == 1 and (first["cut_short"], last["cut_short"]) == (12, 0)
    assert main(flags(trained)) == 0
    shown = capsys.readouterr().out
    assert "exact_match on 12 held-out records: 0.000 (0.000 to 0.242) before, 0.833 (0.552 to 0.953) after." in shown
    assert "Paired difference: +0.833 (+0.406 to +1.000), better." in shown


def test_the_report_has_the_curves_and_the_wrong_answers(trained, tmp_path):
    assert main(["report", trained.training.output_dir, f"--output={tmp_path}/report.html"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<figcaption>metrics/exact_match" in page and "Validation token accuracy" in page and "+0.833" in page
    assert page.count("&lt;b&gt;") == 2 and "<b>" not in page


def test_token_accuracy_is_the_references(trained, base):
    tokenizer, right = byte_tokenizer(), []
    for record in RECORDS:
        prompt = tokenizer.encode_prompt(record["prompt"], chat=True)
        reply = tokenizer.encode(record["completion"] + "<|im_end|>")
        logits = numpy_model.logits(Path(trained.training.output_dir, "final"), prompt + reply)
        right += (logits[len(prompt) - 1 : -1].argmax(1) == reply).tolist()
    assert 0.5 < events(trained, "eval")[-1]["scalars"]["token_accuracy"] == pytest.approx(np.mean(right)) and not all(
        right
    )


def test_eval_runs_no_code_that_a_stored_config_names(trained, base, capsys):
    run, logged = Path(trained.training.output_dir), events(trained, "eval")[-1]
    marker = run.parent / "scorers.ran"
    marker.unlink()
    assert evaluated(capsys, run)["metrics"] == {"exact_match": logged["metrics"]["exact_match"]}
    assert jtrain.load(run).evaluate().metrics.keys() == {"exact_match"} and not marker.exists()
    result = evaluated(capsys, run, f"--metrics=exact_match,{run.parent}/scorers.py:short", f"--against={base}")
    assert (result["metrics"], result["difference"]) == (logged["metrics"], logged["difference"])
    assert result["against"] == events(trained, "eval")[0]["metrics"] and marker.exists()


def test_every_source_gives_its_own_weights(trained, tmp_path, capsys):
    run, (_, middle, last) = Path(trained.training.output_dir), events(trained, "eval")
    assert middle["metrics"]["exact_match"] == last["metrics"]["exact_match"]  # so the earlier stays the best
    val, exports = f"--config.data.val={trained.data.val}", []
    for number, (source, expected) in enumerate(
        [
            ([run, "--step=15"], middle),
            ([run, "--best"], middle),
            ([run / "checkpoints/15"], middle),
            ([run / "final"], last),
        ]
    ):
        result = evaluated(capsys, *source, val, "--config.data.seq_len=32", "--metrics=")
        assert result["loss"] == pytest.approx(expected["val_loss"], abs=1e-5) and not result["metrics"]
        assert main(["export", *map(str, source), str(tmp_path / str(number))]) == 0
        exports.append(support.read_tensors(tmp_path / str(number)))
    for tensors, folder in zip(exports, ("best", "best", "best", "final"), strict=True):
        support.assert_same_tensors(tensors, support.read_tensors(run / folder))
    assert "Exported with jtrain" in (tmp_path / "3/README.md").read_text()
    assert main(["generate", str(run), "--step=15", "--prompt=3"]) == 0
    assert capsys.readouterr().out.endswith("\nok\n")


def test_bad_sources(trained, base, tmp_path):
    run = Path(trained.training.output_dir)
    shutil.copytree(run / "checkpoints/15", tmp_path / "copy")
    for source, options, cause in (
        (run, {"step": 7}, "It has: 15, 30"),
        (run, {"step": 15, "best": True}, "not both"),
        (base, {"best": True}, "not a run directory"),
        (tmp_path / "copy", {}, "outside its run"),
        (tmp_path / "nothing", {}, "There is no"),
        (run, {"overrides": {"optimizer.lr": 1}}, "no effect"),
    ):
        with pytest.raises(jtrain.UserError, match=cause):
            jtrain.load(source, **options)


def test_an_adapter_on_the_hub_is_a_source(base, make_config, tmp_path, monkeypatch):
    jtrain.fit(make_config(lora__rank=2, training__max_steps=2, optimizer__lr=0.1))

    def snapshot(name, revision, allow_patterns, **options):
        for path in (path for pattern in allow_patterns for path in (tmp_path / "run/final").glob(pattern)):
            (tmp_path / "commit").mkdir(exist_ok=True)
            shutil.copy(path, tmp_path / "commit")
        return tmp_path / "commit"

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    merged = [
        jtrain.load(x).export(tmp_path / name, merge=True) for name, x in (("a", "me/mine"), ("b", tmp_path / "run"))
    ]
    support.assert_same_tensors(*map(support.read_tensors, merged))
    assert jtrain.load("me/mine").generate("hi", max_new_tokens=4) == jtrain.load(merged[1]).generate(
        "hi", max_new_tokens=4
    )


def test_prompts_alone_get_metrics_and_no_loss(trained):
    result = jtrain.load(trained.training.output_dir).evaluate([{"prompt": "1"}], ["valid_json"])
    assert (result.targets, result.metrics["valid_json"]["count"]) == (0, 1)


def scripted(*means):
    """A scorer that gives the next of these at each validation, or raises it."""
    remaining = iter(means)

    def planned(completions):
        mean = next(remaining)
        if isinstance(mean, Exception):
            raise mean
        return [mean] * len(completions)

    return planned


@pytest.mark.slow
def test_a_metric_decides_best_patience_and_the_checkpoint_that_is_kept(trained, tmp_path):
    changes = {"training__save_interval": 1, "training__keep_interval": 0, "training__max_checkpoints": 1}
    config = variant(
        trained, tmp_path, evaluation__metrics="", evaluation__best="planned", training__patience=3, **changes
    )
    with jtrain.build(config, metrics=[scripted(0.9, 0.1, 0.5, 0.5)]) as trainer:
        next(report for report in trainer.steps() if report.step == 3)
    result = jtrain.fit(config, metrics=[scripted(0.2, 0.4)])
    assert result.step == 5 and events(config, "early_stop")[0]["reason"].startswith("the validation planned has not")
    assert json.loads((tmp_path / "best/jtrain.json").read_text())["step"] == 2
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["2", "5"]
    assert (result.initial_metrics["planned"]["mean"], result.difference["planned"]["mean"]) == pytest.approx(
        (0.9, -0.5)
    )
    assert jtrain.fit(config, metrics=[scripted()]).metrics == result.metrics


@pytest.mark.slow
def test_a_scorer_that_fails_costs_no_step(trained, tmp_path):
    config = variant(trained, tmp_path, evaluation__metrics="", evaluation__best="loss", training__eval_interval=4)
    with pytest.raises(jtrain.UserError, match="planned failed on") as failure:
        jtrain.fit(config, metrics=[scripted(KeyError(), KeyError())])
    assert not events(config, "step") and "saved" not in str(failure.value)
    with pytest.raises(jtrain.UserError, match=r"returned nan for .*v.jsonl, line 1(.|\n)*saved at step 4"):
        jtrain.fit(config, metrics=[scripted(0, float("nan"))])

    def planned(completions):  # mended, and on another scale
        return [10 + (completion == "ok") for completion in completions]

    result = jtrain.fit(config, metrics=[planned])
    assert (result.initial_metrics["planned"]["mean"], result.difference["planned"]["mean"]) == (10, 1)
    assert [event["step"] for event in events(config, "eval")][:3] == [0, 4, 8]
    assert len(events(config, "step")) == 30
    support.assert_same_tensors(support.final_tensors(config), support.final_tensors(trained))


@pytest.mark.slow
def test_a_finished_run_is_scored_once_by_a_new_metric(trained, tmp_path, capsys):
    shutil.copytree(trained.training.output_dir, tmp_path / "run")
    config = variant(trained, tmp_path / "run", evaluation__metrics="contains", evaluation__best="loss")
    for _ in range(2):
        assert main(flags(config)) == 0
        assert "contains on 12 held-out records: 0.000 (0.000 to 0.242) before, 0.833" in capsys.readouterr().out
    assert len(events(config, "eval")) == 4 and (tmp_path / "run/best.earlier").is_dir()
    assert main([*flags(config), "--config.evaluation.max_records=4"]) == 0
    shown = capsys.readouterr()
    assert "contains on 4 held-out records: 1.000 (0.510 to 1.000). It was not taken" in shown.out
    assert "no longer count" in shown.err


@pytest.mark.slow
def test_from_python_with_records_a_path_and_a_split(trained, base, tmp_path, use_devices):
    use_devices(4)
    seen = []

    def noting(level):
        seen.append(level)
        return [1] * len(level)

    config = tmp_path / "config.yaml"
    sections = {
        "model": {"path": str(base)},
        "data": {"val_fraction": 0.3, "seq_len": 32},
        "sharding": {"zero_stage": 3},
    }
    sections |= {"training": {"output_dir": str(tmp_path / "run"), "max_steps": 2}, "generation": {"max_new_tokens": 3}}
    config.write_text(json.dumps(sections))
    with jtrain.build(config, train=iter(RECORDS), metrics=[noting]) as trainer:
        answers = [trainer.generate(["1", "2"], temperature=1, seed=5) for _ in trainer.steps()]
        val = trainer._job._val
        held_out = byte_tokenizer().decode(val.gather(np.arange(len(val)), np.zeros(len(val))).tokens.ravel().tolist())
    assert answers[-1] == jtrain.load(tmp_path / "run").generate(["1", "2"], temperature=1, seed=5)
    assert seen[0] == [n for n in range(12) if f"user\n{n}<" in held_out]
    assert jtrain.prepare(config, train=RECORDS)["val"]["records"] == len(seen[0]) < 12


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"data__val": None}, "need validation data"),
        ({"evaluation__best": "contains"}, "not among evaluation.metrics"),
        ({"evaluation__metrics": "final_number", "evaluation__best": "loss"}, "no record has one with a number"),
    ],
)
def test_mistakes_show_before_anything_is_written(changes, cause, trained, tmp_path):
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.fit(variant(trained, tmp_path / "run", **changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_validation_and_eval_prompt_alike_after_training_on_token_ids(make_config):
    def total(completion_ids):
        return [sum(ids) for ids in completion_ids]

    config = make_config(training__max_steps=1, generation__max_new_tokens=4)
    result = jtrain.fit(config, val=RECORDS, metrics=[total])
    assert jtrain.load(result.output_dir).evaluate(metrics=[total]).metrics == result.metrics
