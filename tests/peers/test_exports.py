"""What is shipped is what was trained, in transformers 4.57 and 5. `make test-peers` installs both."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import either_version
import numpy as np
import peer
import peft
import pytest
import support
import transformers
from export_support import LLAMA3_ROPE, SPECIAL, TEXT, decoder_entry, edit_json, store_in_format_1, write_tokenizer

import jtrain
from jtrain.config.keys import to_settings
from jtrain.data.chat_template import CHATML
from jtrain.data.conversations import Conversation
from jtrain.data.tokenizer import load_tokenizer
from jtrain.hf.adapter import Adapter
from jtrain.jobs.model_files import read_model
from jtrain.jobs.source import trained_model
from jtrain.main import main
from jtrain.models.architecture import parse_architecture
from jtrain.models.families import with_default_sizes
from jtrain.run.directory import RunDirectory

VERSIONS = (4, 5)
QUESTION = [{"role": "user", "content": "<tide>?"}]
CONVERSATIONS = [
    (QUESTION, None),
    ([{"role": "system", "content": "Own."}, {"role": "user", "content": TEXT}], None),
    (QUESTION, support.tool_use({})["tools"]),
]
IDS = np.random.default_rng(0).integers(0, 259, 150).tolist()

MOODY = "{% if mood is defined %}{{ mood }}{% endif %}" + CHATML
NAMED = [
    {"name": "default", "template": "{{ bos_token }}" + CHATML},
    {"name": "tool_use", "template": "{{ bos_token }}{{ tools | tojson }}" + CHATML},
]
TINY = support.QWEN2 | {"vocab_size": 288, "rope_theta": 1e6, "eos_token_id": 280, "bos_token_id": None}
LLAMA = TINY | {"model_type": "llama", "vocab_size": 284, "tie_word_embeddings": False, "rope_scaling": LLAMA3_ROPE}
QWEN_TOKENIZER = "qwen", "Qwen2TokenizerFast", {"chat_template": MOODY}
# Each is a base model: it does not stop at the end of a turn.
BASES = {
    "qwen2": (TINY, *QWEN_TOKENIZER),
    "qwen3": (TINY | {"model_type": "qwen3", "head_dim": 32}, *QWEN_TOKENIZER),
    "llama3": (LLAMA, "llama", "PreTrainedTokenizerFast", {"chat_template": NAMED, "bos_token": "<|begin|>"}),
}

LORA, TIDE = {"lora__rank": 8}, {"data__add_tokens": "<tide>"}
DEFAULTS = {"data__system": 'Say "it".\n{{ 1 }}', "data__template_vars": {"mood": "calm"}}
NEW = {"model__init": "random", "data__chat_template": "chatml"}
RUNS = {
    "qwen2 from 4, a token added": ("qwen2-4", TIDE | DEFAULTS),
    "qwen2 from 5, LoRA, a token added": ("qwen2-5", LORA | TIDE | DEFAULTS),
    "qwen3 from 4, QLoRA, another theta": (
        "qwen3-4",
        LORA | {"lora__quantize_base": True, "model__architecture__rope_theta": 500},
    ),
    "llama 3 from 5, a longer table, stored in format 1": ("llama3-5", TIDE),
    "llama 3 from 5, LoRA, a longer table": ("llama3-5", LORA | TIDE),
    "a new qwen2, a new tokenizer": ("qwen2-4", NEW | {"data__tokenizer": "unsplit"}),
    "a new qwen2 on bytes": ("qwen2-5", NEW | {"data__tokenizer": "jtrain:bytes"}),
    "a new llama 3 from 4, SmolLM2's tokenizer, a token added": (
        "llama3-4",
        TIDE | {"model__init": "random", "data__tokenizer": "smol", "model__architecture__vocab_size": 49152},
    ),
}
EXPORTS = [
    (name, kind)
    for name, (_, changes) in RUNS.items()
    for kind in (("final", "adapter", "merged") if "lora__rank" in changes else ("final", "export"))
]


def call_in(version, calls, folder):
    if version == 5:
        return either_version.call_each(calls)
    packages = Path(os.environ.get("TRANSFORMERS4", support.ROOT / ".venvs/transformers4"))
    assert (packages / "transformers").is_dir(), "transformers 4 is missing: run make test-peers"
    file = folder / "calls.pickle"
    file.write_bytes(pickle.dumps(calls))
    environment = os.environ | {"PYTHONPATH": str(packages), "USE_FLAX": "0"}
    subprocess.run([sys.executable, either_version.__file__, file], env=environment, check=True)
    return pickle.loads(file.read_bytes())


def outcome(result):
    if isinstance(result, Exception):
        raise result
    return result


def save_bases(root):
    for version in VERSIONS:
        calls = []
        for name, (config, style, tokenizer_class, options) in BASES.items():
            folder = write_tokenizer(root / f"{name}-{version}", style, eos_token="<|endoftext|>", **options)
            calls.append(("save_base", folder, config, tokenizer_class, {"additional_special_tokens": SPECIAL[1:3]}))
        assert {outcome(result)[0] for result in call_in(version, calls, root)} == {str(version)}


def train(root, name):
    """Learns one reply by heart. Returns what training's own tokenizer and checkpoint give."""
    base, changes = RUNS[name]
    tokenizers = {"unsplit": write_tokenizer(root / "unsplit", "unsplit"), "smol": peer.smol_folder()}
    changes = {
        key: tokenizers.get(value, value) if key == "data__tokenizer" else value for key, value in changes.items()
    }
    data = support.write_jsonl(root / "chat.jsonl", [support.chat("<tide>?", "yes")])
    steps = {"data__batch_size": 1, "data__seq_len": 96, "optimizer__lr": 1e-2, "training__max_steps": 50}
    config = support.make_config(root / base, data, root / name, **steps | changes)
    jtrain.fit(config)
    tokenizer = read_model(to_settings(config)).tokenizer
    rendered = [
        tokenizer.template_for(bool(tools)).render(Conversation(messages, tools), add_generation_prompt=True)
        for messages, tools in CONVERSATIONS
    ]
    ids = [*IDS, *tokenizer.encode(TEXT)]
    return {
        "rendered": rendered,
        "prompts": [tokenizer.encode(text) for text in rendered],
        "text": [*tokenizer.start_ids, *tokenizer.encode(TEXT)],
        "ids": ids,
        "logits": peer.stored_logits(trained_model(RunDirectory(root / name), {}), ids),
    }


# Tokenizers whose other files say more than tokenizer.json. The template shows the named tokens.
SHOWN = "{{ bos_token }}|{{ eos_token }}|{{ unk_token }}|{{ pad_token }}|{{ sep_token }}|{{ tide_token }}"
DECODER = {str(280 + i): decoder_entry(text) for i, text in enumerate(SPECIAL)}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|im_end|>", "chat_template": SHOWN}
LAYOUTS = {
    "a token only in the decoder": (GENERIC | {"added_tokens_decoder": DECODER | {"284": decoder_entry("<tide>")}}, {}),
    "other flags in the decoder": (
        GENERIC | {"added_tokens_decoder": DECODER | {"282": decoder_entry("<|im_end|>", rstrip=True)}},
        {},
    ),
    "added_tokens.json": (GENERIC, {"added_tokens.json": {"<tide>": 284}}),
    "named and listed tokens": (GENERIC | {"sep_token": "<tide>", "additional_special_tokens": ["high"]}, {}),
    "a model's own named token": (GENERIC | {"extra_special_tokens": {"tide_token": "<tide>"}}, {}),
    "the map wins": (
        GENERIC,
        {"special_tokens_map.json": {"eos_token": "<|endoftext|>", "pad_token": {"content": "<tide>", "lstrip": True}}},
    ),
    "the map is ignored": (
        GENERIC | {"added_tokens_decoder": DECODER},
        {"special_tokens_map.json": {"bos_token": "<|begin|>"}},
    ),
    "GPT-2's defaults": ({"tokenizer_class": "GPT2Tokenizer", "chat_template": SHOWN, "add_prefix_space": True}, {}),
    "add_bos_token without effect": (GENERIC | {"bos_token": "<|begin|>", "add_bos_token": True}, {}),
}


def write_layout(root, name):
    """The folder, and the same as jtrain saves it."""
    config, files = LAYOUTS[name]
    folder, saved = write_tokenizer(root / name, "gpt2", **config), root / f"{name}, saved"
    for file, fields in files.items():
        (folder / file).write_text(json.dumps(fields))
    saved.mkdir()
    load_tokenizer(folder).save(saved)
    return {"given": folder, "saved": saved}


@pytest.fixture(scope="module")
def matrix(tmp_path_factory):
    """What training gives for each run, and what each version gives for each folder."""
    root = tmp_path_factory.mktemp("exports")
    save_bases(root)
    trained, calls = {name: train(root, name) for name in RUNS}, {}
    for name, kind in EXPORTS:
        run, folder = root / name, root / name / kind
        if "format 1" in name:
            store_in_format_1(run)
        if kind != "final":
            merge = ["--merge", "--val-rows=0"] if kind == "merged" else []
            assert main(["export", str(run), str(folder), *merge]) == 0
        calls[name, kind] = "use_export", folder, CONVERSATIONS, TEXT, trained[name]["ids"]
    for name in LAYOUTS:
        for kind, folder in write_layout(root, name).items():
            calls[name, kind] = "read_tokenizer", folder, TEXT
    theirs = {version: dict(zip(calls, call_in(version, [*calls.values()], root), strict=True)) for version in VERSIONS}
    return root, trained, theirs


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize(("name", "kind"), EXPORTS)
def test_an_export_gives_trainings_ids_and_logits_and_stops(name, kind, version, matrix):
    ours, theirs = matrix[1][name], outcome(matrix[2][version][name, kind])
    assert theirs["version"].startswith("4.57." if version == 4 else "5.")
    assert (theirs["prompts"], theirs["text"]) == (ours["prompts"], ours["text"])
    print("largest difference in logits:", np.abs(theirs["logits"] - ours["logits"]).max())
    np.testing.assert_allclose(theirs["logits"], ours["logits"], atol=2e-4)
    assert theirs["answer"] == "yes<|im_end|>"


def test_the_runs_have_what_the_matrix_is_about(matrix):
    root, trained, _ = matrix
    plain, own_system, _ = trained["qwen2 from 4, a token added"]["rendered"]
    assert plain.startswith('calm<|im_start|>system\nSay "it".\n{{ 1 }}<|im_end|>') and "Say" not in own_system
    named = trained["llama 3 from 5, LoRA, a longer table"]["rendered"]
    assert ["weather" in text for text in named] == [False, False, True]
    assert 284 in trained["qwen2 from 4, a token added"]["text"]
    assert 49152 in trained["a new llama 3 from 4, SmolLM2's tokenizer, a token added"]["text"]
    assert "rope_scaling" not in json.loads((root / "llama3-5/config.json").read_text())
    assert "rope_parameters" not in json.loads((root / "llama3-4/config.json").read_text())


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", ["given", "saved"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_tokenizer_is_read_as_transformers_reads_it(name, kind, version, matrix):
    ours = load_tokenizer(matrix[0] / name)
    shown = ours.template.render(Conversation([{"role": "user", "content": ""}]))
    assert outcome(matrix[2][version][name, kind]) == ([*ours.start_ids, *ours.encode(TEXT)], shown)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "llama"])
def test_a_configs_defaults_are_transformers(family):
    theirs = transformers.AutoConfig.for_model(family, num_attention_heads=64)
    sparse = with_default_sizes({"model_type": family, "num_attention_heads": 64})
    assert parse_architecture(sparse, "") == parse_architecture(theirs.to_dict(), "")


@pytest.mark.parametrize("start", [True, "gaussian", "orthogonal"])
def test_an_adapter_that_peft_saved_gives_its_logits(start, base, tmp_path):
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=start, task_type="CAUSAL_LM")
    model = peft.get_peft_model(peer.load(base), config)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(0, 0.1)
    model.save_pretrained(tmp_path / "plain")
    np.testing.assert_allclose(peer.our_logits(tmp_path / "plain", IDS), peer.logits(model, IDS), atol=1e-4)
    edit_json(shutil.copytree(tmp_path / "plain", tmp_path / "kasa") / "adapter_config.json", kasa_config={"beta": 1})
    with pytest.raises(jtrain.UserError, match="kasa_config"):
        Adapter(tmp_path / "kasa")
