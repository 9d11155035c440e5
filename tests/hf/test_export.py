"""Reading a model's files as transformers does, and writing them back. `peers/test_exports.py` asks transformers."""

import dataclasses
import json
import re
import shlex
import shutil

import gguf
import numpy as np
import pytest
import safetensors.numpy
import support
from export_support import LLAMA3_ROPE, TEXT, decoder_entry, store_in_format_1, write_tokenizer

import jtrain
from jtrain.config.keys import to_settings
from jtrain.data.chat_template import CHATML
from jtrain.data.tokenizer import load_tokenizer
from jtrain.hf import adapter, hub
from jtrain.hf.adapter import Adapter
from jtrain.hf.safetensors import FLOAT_TYPES
from jtrain.jobs.model_files import read_model
from jtrain.jobs.model_folder import note_vllm_limits, write_assets
from jtrain.main import main
from jtrain.models.architecture import parse_architecture, with_overrides
from jtrain.models.lora import LoraSpec

LLAMA = {name: value for name, value in support.QWEN2.items() if name != "rope_theta"} | {"model_type": "llama"}


def read_json(file):
    return json.loads(file.read_text())


@pytest.fixture
def read(make_config):
    return lambda **changes: read_model(to_settings(make_config(**changes)))


@pytest.fixture
def assets(tmp_path):
    def write(model):
        (folder := tmp_path / "written").mkdir()
        write_assets(folder, model, FLOAT_TYPES["F32"], is_chat=False)
        return folder

    return write


@pytest.mark.parametrize(
    "fields",
    [
        {"use_mrope": False, "sliding_window": 8, "use_sliding_window": False, "max_window_layers": 1},
        {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2},
        {"use_sliding_window": True, "sliding_window": None},
        {"is_llama_config": True, "rope_interleaved": False, "pretraining_tp": 1, "transformers.js_config": {"a": 1}},
        {"unsloth_fixed": True, "unsloth_version": "2025.1", "_name_or_path": "a/b", "pad_token_id": 3},
        {"is_causal": True, "pruned_heads": {}, "top_k": 50, "is_decoder": False, "of_tomorrow": None},
    ],
)
def test_harmless_fields_of_a_config_change_nothing(fields):
    assert parse_architecture(support.QWEN2 | fields, "") == parse_architecture(support.QWEN2, "")


@pytest.mark.parametrize(
    "name",
    [
        "llama3.1-8b",
        "qwen2.5-0.5b",
        "qwen2.5-1.5b",
        "qwen2.5-7b",
        "qwen3-0.6b",
        "qwen3-30b-a3b",
        "qwen3.5-0.8b",
        "qwen3.5-35b-a3b",
    ],
)
def test_published_configs_are_read(name):
    assert parse_architecture(read_json(support.shared(f"models/{name}/config.json")), name).rope_theta >= 5e5


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"is_causal": False}, "is_causal=False"),
        ({"sliding_window": 8}, "sliding-window"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "sliding-window"),
        ({"rope_scaling": {"type": "longrope", "factor": 2}}, "longrope"),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
    ],
)
def test_a_config_of_another_model_is_refused_with_no_advice_to_edit_it(fields, cause):
    with pytest.raises(jtrain.UserError, match=cause) as raised:
        parse_architecture(LLAMA | fields, "")
    assert not re.search(r"model\.config|without|false", str(raised.value))


@pytest.mark.parametrize("fields", [{"logit_scale": 2}, {"use_rope": False}, {"per_layer_config": {"0": {"a": 1}}}])
def test_an_unknown_field_of_a_config_is_refused(fields):
    with pytest.raises(jtrain.UserError, match=f"does not know {next(iter(fields))}"):
        parse_architecture(LLAMA | fields, "")


def test_ropes_defaults_and_precedence_are_transformers():
    assert parse_architecture(LLAMA, "").rope_theta == 10_000
    short = {name: value for name, value in LLAMA3_ROPE.items() if not name.startswith("original")}
    assert parse_architecture(LLAMA | {"rope_scaling": short}, "").rope_scaling.original_max_position_embeddings == 4096
    both = LLAMA | {"rope_parameters": LLAMA3_ROPE, "rope_scaling": {"rope_type": "default", "rope_theta": 7}}
    assert parse_architecture(both, "").rope_scaling is None
    assert parse_architecture(with_overrides(both, {"rope_theta": 9}), "").rope_theta == 9


def test_a_qwen2_without_biases_is_a_llama_without_a_window():
    config = with_overrides(support.QWEN2 | {"sliding_window": 8, "use_sliding_window": False}, {"use_bias": False})
    assert parse_architecture(config, "").family == "llama" and "sliding_window" not in config


def test_rope_is_written_for_both_versions(read, assets, tmp_path):
    (tmp_path / "5.json").write_text(json.dumps(LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}}))
    written = read_json(assets(read(model__config=tmp_path / "5.json")) / "config.json")
    assert (written["rope_theta"], written["rope_scaling"]) == (5e5, LLAMA3_ROPE)


def write_adapter(folder, **fields):
    folder.mkdir()
    tensors = {"base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight": np.zeros((2, 64), np.float32)}
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    usual = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": "some/base"}
    (folder / "adapter_config.json").write_text(json.dumps(usual | fields))
    return folder


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": False, "bias": "none", "lora_dropout": 0.1},
        {"auto_mapping": {"unsloth_fixed": True}, "megatron_core": "megatron.core", "qalora_group_size": 16},
        {"init_lora_weights": True, "corda_config": {"corda_method": "ipm"}, "rank_pattern": {}, "use_next": False},
    ],
)
def test_harmless_fields_of_an_adapter_change_nothing(fields, tmp_path):
    assert Adapter(write_adapter(tmp_path / "adapter", **fields)).spec == LoraSpec(2, 4, ("q_proj",))


@pytest.mark.parametrize(
    "fields",
    [
        {"init_lora_weights": "astra"},
        {"init_lora_weights": "pissa_niter_4"},
        {"init_lora_weights": "of_tomorrow"},
        {"layers_to_transform": 0},
        {"use_next": True},
        {"task_type": "SEQ_CLS"},
        {"peft_type": "IA3"},
    ],
)
def test_an_adapter_that_may_not_be_plain_lora_is_refused(fields, tmp_path):
    with pytest.raises(jtrain.UserError, match=f"it has {next(iter(fields))}="):
        Adapter(write_adapter(tmp_path / "adapter", **fields))


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize("on_hub", [False, True])
def test_an_adapter_in_model_path_is_pointed_to_its_key(on_hub, has_config, base, make_config, tmp_path, monkeypatch):
    folder = write_adapter(tmp_path / "adapter")
    if has_config:
        shutil.copytree(base, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    monkeypatch.setattr(hub, "download", lambda *arguments, **options: folder)
    with pytest.raises(jtrain.UserError, match=r"lora\.adapter to its folder, and model\.path .* some/base") as raised:
        jtrain.fit(make_config(model__path="some/adapter" if on_hub else folder))
    assert ("hf download some/adapter" in str(raised.value)) == on_hub


def test_the_fingerprint_covers_the_files_beside_the_tokenizer(tmp_path):
    def tokenizer(name, **config):
        return load_tokenizer(write_tokenizer(tmp_path / name, "gpt2", eos_token="<|im_end|>", **config))

    plain, same = tokenizer("plain"), tokenizer("same", added_tokens_decoder={"282": decoder_entry("<|im_end|>")})
    longer = tokenizer("longer", added_tokens_decoder={"284": decoder_entry("<tide>")})
    stripping = tokenizer("stripping", added_tokens_decoder={"282": decoder_entry("<|im_end|>", rstrip=True)})
    assert longer.encode("<tide>") == [284] and stripping.encode("<|im_end|> ") == [282]
    assert plain.fingerprint() == same.fingerprint()
    assert len({one.fingerprint() for one in (plain, longer, stripping, tokenizer("sep", sep_token="<|begin|>"))}) == 4


def test_a_named_token_without_a_row_stays_text_and_is_not_exported(read, assets, tmp_path, capsys):
    model = write_tokenizer(support.write_model(tmp_path / "model", vocab_size=284), "gpt2", pad_token="[PAD]")
    files = read(model__path=model)
    assert files.tokenizer.size == 284 and "[PAD]" in capsys.readouterr().err
    assert load_tokenizer(assets(files)).size == 284 and not capsys.readouterr().err


def test_the_file_decides_the_bos_and_says_so(tmp_path, capsys):
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<|begin|>", "add_bos_token": True}
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, "gpt2", **config, add_eos_token=True))
    assert tokenizer.start_ids == [] and "without a BOS" in capsys.readouterr().err
    tokenizer.save(tmp_path)
    written = read_json(tmp_path / "tokenizer_config.json")
    assert written["add_bos_token"] is False and "add_eos_token" not in written


def test_a_damaged_table_of_tokens_is_named(tmp_path):
    with pytest.raises(jtrain.UserError, match=r"added_tokens_decoder in .*tokenizer_config\.json"):
        load_tokenizer(write_tokenizer(tmp_path, "gpt2", added_tokens_decoder={"284": "<tide>"}))


@pytest.mark.parametrize(("style", "is_kept_whole"), [("qwen", False), ("gpt2", True), ("llama", True)])
def test_only_a_tokenizer_that_is_not_qwens_asks_to_be_read_whole(style, is_kept_whole, tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path, style))
    for model_type, expected in (("qwen2", is_kept_whole), ("llama", False)):
        tokenizer.save(tmp_path, model_type)
        assert ("trust_remote_code" in read_json(tmp_path / "tokenizer_config.json")) == expected


def test_an_export_says_when_its_tokenizer_differs_from_trainings(read, assets, tmp_path, capsys):
    """Format 1 let the end token be an ordinary one, which transformers cuts out of words."""
    folder = write_tokenizer(tmp_path / "old", "gpt2", eos_token="h")
    assets(dataclasses.replace(read(), tokenizer=load_tokenizer(folder, format_1=True)))
    assert "differs from training's in the ids of" in capsys.readouterr().err


def test_a_new_model_stops_at_its_own_tokenizers_tokens(read, assets, tmp_path):
    borrowed = support.write_model(tmp_path / "model", eos_token_id=[2, 7], pad_token_id=151643)
    folder = assets(read(model__path=borrowed, model__init="random", data__tokenizer="jtrain:bytes"))
    assert read_json(folder / "generation_config.json") == {"eos_token_id": [256], "pad_token_id": 256}
    assert "pad_token_id" not in read_json(folder / "config.json")


@pytest.mark.slow
def test_a_run_in_format_1_evaluates_and_exports_as_it_trained(make_config, tmp_path, capsys):
    templates = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ tools }}" + CHATML}]
    model = support.write_model(tmp_path / "model", vocab_size=288)
    (model / "chat_template.jinja").unlink()
    write_tokenizer(model, "gpt2", chat_template=templates)
    data = support.write_jsonl(tmp_path / "text.jsonl", [{"text": "the <tide> is high at the end"}])
    config = make_config(model__path=model, data__train=data, data__val=data, data__add_tokens="<tide>")
    result, trained = jtrain.fit(config), read_model(to_settings(config)).tokenizer
    store_in_format_1(run := result.output_dir)
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(result.val_loss, abs=1e-5)

    assert main(["export", str(run), str(tmp_path / "out")]) == 0
    exported = load_tokenizer(tmp_path / "out")
    assert exported.encode(TEXT) == trained.encode(TEXT) and exported.templates == trained.templates
    assert read_json(tmp_path / "out/tokenizer_config.json")["added_tokens_decoder"]["284"]["content"] == "<tide>"
    assert not {"is_causal", "logit_scale"} & read_json(tmp_path / "out/config.json").keys()
    assert main(["export", str(run), str(tmp_path / "gguf"), "--format=gguf"]) == 0
    file = gguf.GGUFReader(tmp_path / "gguf/model.gguf")
    assert file.get_field("tokenizer.chat_template.tool_use").contents() == templates[1]["template"]


@pytest.mark.slow
def test_vllms_refusal_is_said_with_a_command_that_works(make_config, tmp_path, capsys):
    result = jtrain.fit(make_config("it's a run", lora__rank=4, data__add_tokens="<|im_end|>", training__max_steps=1))
    at_the_end = capsys.readouterr().err
    assert main(["export", str(result.output_dir), str(tmp_path / "adapter")]) == 0
    for text in (at_the_end, capsys.readouterr().err, (tmp_path / "adapter/README.md").read_text()):
        assert text.count("trainable_tokens_delta") == 1
    command = re.search(r"`jtrain (export .*)`", at_the_end)[1].replace("OUT_DIR", str(tmp_path / "merged"))
    assert main(shlex.split(command)) == 0 and (tmp_path / "merged/model.safetensors").is_file()


@pytest.mark.parametrize(
    ("rank", "changes", "said"),
    [
        (16, {}, ""),
        (17, {}, "--max-lora-rank=32"),
        (300, {}, "--max-lora-rank=320"),
        (513, {}, "above 512"),
        (4, {"model__architecture__rope_theta": 5}, "the base's own config"),
    ],
)
def test_vllms_other_limits_are_said(rank, changes, said, make_config, tmp_path, capsys):
    note_vllm_limits(tmp_path, make_config(**changes).to_dict(), LoraSpec(rank, 1, ("q_proj",)))
    note = capsys.readouterr().err
    assert said in note and bool(note) == bool(said)
    if said.startswith("--"):
        assert adapter.vllm_command(rank).endswith(f"--tokenizer=. --generation-config=. {said}")
