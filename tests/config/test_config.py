import runpy

import pytest
import support

import jtrain
from jtrain.cli.flags import read_config, split_overrides
from jtrain.config import keys
from jtrain.config.keys import KEYS, find_key, to_settings
from jtrain.errors import UserError


@pytest.mark.parametrize("path", sorted(support.ROOT.glob("configs/*.py")), ids=lambda path: path.name)
def test_shipped_configs_need_no_further_flag(path):
    assert to_settings(jtrain.load_config(path)).data.train == "jtrain:sample"


def test_yaml_and_flags_are_read_as_people_write_them(tmp_path):
    path = tmp_path / "run.yaml"
    path.write_text('optimizer: {lr: 1e-4}\ndata:\n  packing: "false"\n\xa0 max_length:\xa064\nlora:\n', "utf-16")
    config = jtrain.load_config(path)
    assert (config.optimizer.lr, config.data.packing, config.data.seq_len) == (1e-4, False, 64)
    arguments = ["--config.training.max_steps=1e3", "x", "--config.lora.target_modules", "q_proj,k_proj"]
    assert split_overrides(arguments) == (
        ["x"],
        {"training.max_steps": 1000, "lora.target_modules": ("q_proj", "k_proj")},
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.yaml", "optimizer: {lrr: 1}", "Did you mean optimizer.lr"),
        ("a.yaml", "training: {batch_size: 1}", "data.batch_size"),
        ("a.yaml", "data: {batch_size: 0}", "data.batch_size must be at least 1"),
        ("a.yaml", "data: {batch_size: 1.5}", "whole number"),
        ("a.yaml", "optimizer: {lr: .nan}", "optimizer.lr must be a number"),
        ("a.yaml", "training: {lr_scheduler: plateau}", "cannot be 'plateau'"),
        ("a.yaml", "quantize: {bits: 4}", "lora.quantize_base"),
        ("a.yaml", "merge: {method: ties}", "jtrain export"),
        ("a.yaml", "training: {mode: regression}", "model.mode: tabular"),
        ("a.yaml", "training: {curriculum: [{data: a, until: 3}]}", "Unknown key until"),
        ("a.yaml", "data: &a {x: *a}", "recursion|nested|twice"),
        ("a.yaml", "data: {}\ndata: {}", "line 2.*twice"),
        ("a.yaml", "data:\n\tx: 1", "line 2"),
        ("a.py", "import jtrain\ndef get_config():\n    jtrain.default_config().data.trian = 1", "line 3.*train"),
        ("a.py", "", "get_config"),
    ],
)
def test_a_bad_config_names_its_cause(name, text, cause, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(jtrain.UserError, match=cause):
        jtrain.load_config(tmp_path / name)


def test_the_reference_page_is_current():
    script = runpy.run_path(support.ROOT / "scripts/write_config_reference.py")
    assert script["PAGE"].read_text() == script["current_page"](), "run scripts/write_config_reference.py"


ENTRENAR = """
model:
  path: {model}/model.safetensors
  mode: transformer
  architecture: {{num_layers: 2, num_heads: 4, num_key_value_heads: 2, max_seq_length: 64, use_bias: "true"}}
data: {{train: {data}, batch_size: 4, max_length: 32, tokenizer: {model}/tokenizer.json}}
optimizer: {{name: adamw, lr: 1e-3, beta2: 0.95, weight_decay: 0.01}}
training:
  mode: causal_lm
  epochs: 1
  output_dir: {run}
  grad_clip:
  checkpoints: 4
  max_checkpoints: 0
  shuffle: "false"
  seed: 010
  curriculum:
    - {{data: {data}, until_step: 1}}
    - data: {data}
  distributed: {{world_size: 1, rank: 0, role: coordinator, backend: cuda}}
lora: {{rank: 2, alpha: 4, target_modules: qv}}
"""


@pytest.mark.slow
def test_an_entrenar_spec_runs_as_it_is(base, data, tmp_path, capsys):
    (tmp_path / "spec.yaml").write_text(ENTRENAR.format(model=base, data=data, run=tmp_path / "run"))
    result = jtrain.fit(jtrain.load_config(tmp_path / "spec.yaml"))
    assert (result.step, result.facts["remat"]) == (4, "full")
    assert result.facts["config"]["training"].items() >= {"seed": 10, "grad_clip": 0, "shuffle": False}.items()
    assert capsys.readouterr().err.count("no meaning here") == 1


def test_a_shipped_config_is_found_by_name_unless_a_file_has_that_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert jtrain.load_config("tiny").model.init == "random" and not capsys.readouterr().err
    assert jtrain.load_config("configs/tiny.py").model.init == "random" and "shipped" in capsys.readouterr().err
    with pytest.raises(jtrain.UserError, match="quickstart, qwen05b"):
        jtrain.load_config("mine/tiny.py")
    (tmp_path / "tiny.py").write_text("from jtrain import default_config as get_config")
    assert jtrain.load_config("tiny.py").model.init == "pretrained"


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("training.min_lr", "has no floor"),
        ("training.learning_rate", r"Did you mean optimizer\.lr\?"),
        ("per_device_train_batch_size", r"Did you mean data\.batch_size\?"),
        ("lora.r", r"Did you mean lora\.rank\?"),
        ("training.max_stpes", r"Did you mean training\.max_steps\?"),
        ("trainng.seed", r"Did you mean training\.seed\?"),
        ("training.noise", "The keys of training are: output_dir"),
        ("colour", "The sections are: model"),
    ],
)
def test_a_key_is_suggested_only_if_it_is_near_or_a_peers_name(name, advice):
    with pytest.raises(UserError, match=advice):
        find_key(name)


def test_every_peers_name_leads_to_a_key():
    assert keys._PEERS_NAMES.keys() <= KEYS.keys()


def test_a_python_config_gets_the_same_advice(tmp_path):
    lines = ["import jtrain", "def get_config():", "  config = jtrain.default_config()", "  config.training.min_lr = 0"]
    (tmp_path / "mine.py").write_text("\n".join(lines))
    with pytest.raises(UserError, match=r"line 4: Unknown config key min_lr\. The learning rate has no floor"):
        jtrain.load_config(tmp_path / "mine.py")


def test_template_variables_keep_their_names_and_types_from_every_source(tmp_path):
    expected = {"enable_thinking": False, "Day": "2020-03-01", "budget": 5, "word": "false"}
    (tmp_path / "a.yaml").write_text(
        "data:\n  template_vars:\n    enable_thinking: false\n    Day: 2020-03-01\n    budget: 5\n    word: 'false'\n"
    )
    (tmp_path / "b.yaml").write_text("data:\n  template_vars: {enable_thinking: true, budget: 5}\n")
    flags = ["template_vars={Day: 2020-03-01, word: 'false'}", "template_vars.enable_thinking=false"]
    _, overrides = split_overrides([f"--config.data.{flag}" for flag in flags])
    in_python = jtrain.default_config()
    in_python.data.template_vars = expected
    for config in (jtrain.load_config(tmp_path / "a.yaml"), read_config(tmp_path / "b.yaml", overrides), in_python):
        assert to_settings(config).data.template_vars == expected
    for wrong in ("enable_thinking=false", "{enable_thinking:false}", "{messages: 1}", "{a b: 1}"):
        with pytest.raises(UserError, match=r"data\.template_vars"):
            to_settings({"data": {"template_vars": wrong}})
