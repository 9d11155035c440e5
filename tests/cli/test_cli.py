"""The commands, and what they say about bad input."""

import json
import shutil

import huggingface_hub.constants
import numpy as np
import numpy_model
import pytest
import support
from support import flags, read_jsonl

from jtrain.main import main
from jtrain.train.step import LanguageStep


def run_json(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_train_then_eval(make_config, base, data, tmp_path, capsys):
    config = make_config(data__val=data, model__path=shutil.copytree(base, tmp_path / "model"))
    before = run_json(capsys, "eval", *flags(config))
    assert before["loss"] == pytest.approx(numpy_model.mean_loss(base, read_jsonl(data)), abs=1e-5)
    assert before["perplexity"] == pytest.approx(np.exp(before["loss"]))
    assert before["targets"] == sum(label != -100 for record in read_jsonl(data) for label in record["labels"])

    assert main(flags(config)) == 0
    shown = capsys.readouterr().out
    shutil.rmtree(tmp_path / "model")
    after = run_json(capsys, "eval", (tmp_path / "run").rename(tmp_path / "moved"))
    assert f"{before['loss']:.4f} before, {after['loss']:.4f} after" in shown
    assert "step 3/3" in shown and "tok/s" in shown and "\x1b" not in shown

    log = read_jsonl(tmp_path / "moved/training_log.jsonl")
    assert [event["type"] for event in log] == [
        "config",
        "eval",
        "epoch_start",
        *["step"] * 3,
        "epoch_end",
        "eval",
        "checkpoint",
        "complete",
    ]
    assert log[0]["num_params"] == sum(tensor.size for tensor in support.read_tensors(base).values())
    assert {"timestamp", "epoch", "loss", "lr", "grad_norm", "tokens", "targets", "tok_s", "mfu"} < log[3].keys()


@pytest.fixture
def refused(make_config, tmp_path, capsys, monkeypatch):
    """The message of a command that must end before it compiles or writes anything."""
    monkeypatch.delattr(LanguageStep, "compile")

    def refused(*arguments):
        assert main([*flags(make_config()), *arguments]) == 2
        assert not (tmp_path / "run").exists()
        return capsys.readouterr().err

    return refused


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--config.data.trian=x", "Did you mean data.train"),
        ("--config=absent.py", "no config file absent.py"),
        ("--config.data.train=absent.jsonl", "data.train: absent.jsonl does not exist"),
        ("--config.data.val=absent\x1b[2J", "data.val: absent\\x1b[2J"),
        ("--config.data.tokenizer=absent", "no tokenizer"),
        ("--config.data.chat_template=absent", "data.chat_template"),
        ("--config.data.input_column=q", "no field q"),
        ("--config.data.seq_len=5000", "4096 positions"),
        ("--config.model.path=./absent", "no folder ./absent"),
        ("--config.model.architecture.intermediate_size=96", "has shape"),
        ("--config.model.architecture.num_kv_heads=3", "multiple"),
        ("--config.optimizer.momentum=0.9", "no effect on adamw"),
        ("--config.lora.target_modules=query", "matches nothing"),
    ],
)
def test_a_bad_flag(flag, cause, refused):
    assert cause in refused(flag)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model_type": "gpt2"}, "gpt2 is not supported"),
        ({"rope_theta": None}, "rope_theta is missing"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 4}}, "dynamic"),
        ({"sliding_window": 16, "model_type": "llama"}, "sliding-window"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
        ({"vocab_size": 200}, "tokenizer has 259 tokens"),
    ],
)
def test_a_model_that_we_would_compute_differently(change, cause, refused, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(support.QWEN2 | change))
    assert cause in refused(f"--config.model.config={tmp_path}/config.json")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json", "config.json"])
def test_a_model_file_that_is_cut_or_missing(name, refused, base, tmp_path):
    path = shutil.copytree(base, tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:-100])
    assert name in refused(f"--config.model.path={path.parent}")
    path.unlink()
    assert name in refused(f"--config.model.path={path.parent}")


def test_an_unreachable_hub(refused, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert "cannot be fetched from the Hub" in refused("--config.model.path=nobody/nothing")


def test_a_model_folder_is_not_overwritten(refused, base):
    assert "Choose another training.output_dir" in refused(f"--config.training.output_dir={base}")
