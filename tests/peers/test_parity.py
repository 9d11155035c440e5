import json
from pathlib import Path

import numpy as np
import peer
import pytest
import support
import torch
import transformers
from support import chat, logged, read_jsonl, write_jsonl

import jtrain
from jtrain.data.tokenizer import load_tokenizer

LLAMA3_SCALING = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
IDS = np.random.default_rng(0).integers(0, 256, 2001).tolist()


@pytest.mark.parametrize(
    "model",
    [
        {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": False},
        {"model_type": "qwen2", "tie_word_embeddings": False, "shard_size": "100KB"},
        {"model_type": "qwen3", "head_dim": 32},
        {"model_type": "llama", "rope_scaling": {"rope_type": "llama3", **LLAMA3_SCALING}},
        {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    ],
    ids=["qwen2", "qwen2 untied in shards", "qwen3", "llama 3", "llama with biases"],
)
def test_logits_of_tiny_models(model, tmp_path):
    folder = peer.write_model(tmp_path, **model)
    np.testing.assert_allclose(peer.our_logits(folder, IDS), peer.logits(peer.load(folder), IDS), atol=1e-4)


def test_rope_theta_in_either_place(tmp_path):
    folder = peer.write_model(tmp_path, rope_theta=5e5)
    expected, config = peer.logits(peer.load(folder), IDS), json.loads((folder / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    (folder / "config.json").write_text(json.dumps(config))
    np.testing.assert_allclose(peer.our_logits(folder, IDS)[2000], expected[2000], atol=1e-4)


def test_logits_of_smollm2():
    folder, (record,) = Path(peer.smol_folder()), peer.tokenised([chat("What is 6 times 7?", "It is 42.")])
    ids = record["input_ids"]
    np.testing.assert_allclose(peer.our_logits(folder, ids), peer.logits(peer.load(folder), ids), atol=1e-3)


def test_ten_steps_track_pytorchs_adamw(make_config, base, tmp_path):
    records = support.ragged_records(20) * 2
    schedule = {"training__lr_scheduler": "cosine", "training__warmup_steps": 2, "training__shuffle": False}
    train = write_jsonl(tmp_path / "train.jsonl", records)
    jtrain.fit(config := make_config(data__train=train, optimizer__lr=3e-3, optimizer__weight_decay=0.5, **schedule))

    model = peer.load(base)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    losses = peer.train(
        model,
        [records[first : first + 4] for first in range(0, 40, 4)],
        [{"params": matrices, "weight_decay": 0.5}, {"params": vectors, "weight_decay": 0}],
        schedule=lambda step: (step + 1) / 2 if step < 2 else (1 + np.cos(np.pi * (step - 2) / 8)) / 2,
        lr=3e-3,
    )
    assert logged(config) == pytest.approx(losses, abs=1e-3)


@pytest.mark.parametrize(
    ("model", "changes", "tolerance"),
    [
        ({}, {}, 1e-5),
        ({"model_type": "qwen3", "head_dim": 16, "tie_word_embeddings": False, "dtype": torch.bfloat16}, {}, 0.01),
        ({"model_type": "llama"}, {"lora__rank": 4, "lora__alpha": 5, "optimizer__lr": 1e-2}, 1e-5),
        ({}, {"model__init": "random", "model__architecture__num_hidden_layers": 3}, 1e-5),
    ],
    ids=["full", "bf16", "LoRA", "from scratch"],
)
def test_final_gives_our_validation_loss(model, changes, tolerance, make_config, data, tmp_path):
    folder = peer.write_model(tmp_path / "model", **model)
    result = jtrain.fit(make_config(model__path=folder, data__val=data, **changes))
    assert result.val_loss < result.initial_val_loss - 0.05
    theirs = peer.loss(peer.load(tmp_path / "run/final"), read_jsonl(data)).item()
    assert theirs == pytest.approx(result.val_loss, abs=tolerance)


def test_a_chat_tuned_base_model_stops_in_plain_generate(make_config, tmp_path):
    conversation = chat("hi", "yes")
    train = write_jsonl(tmp_path / "chat.jsonl", [conversation])
    jtrain.fit(make_config(data__train=train, optimizer__lr=1e-2, training__max_steps=30))
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    prompt = tokenizer.apply_chat_template(
        conversation["messages"][:1], add_generation_prompt=True, return_tensors="pt"
    )
    output = peer.load(tmp_path / "run/final").generate(**prompt, max_new_tokens=20)[0]
    assert tokenizer.decode(output[prompt["input_ids"].shape[1] :]) == "yes<|im_end|>"


@pytest.mark.parametrize("family", ["smollm2", "qwen2.5", "qwen3"])
def test_ids_equal_apply_chat_template(family, tmp_path):
    folder = Path(peer.smol_folder()) if family == "smollm2" else support.shared("models/qwen2.5-0.5b")
    template = support.shared("models/qwen3-0.6b/chat_template.jinja").read_text() if family == "qwen3" else None
    conversations = [
        chat("Héllo  wörld 🙂 12345", " A\n", "again", "\n\nB"),
        chat("x", "<think>\none\n</think>\n\nA", "y", "<think>\ntwo\n</think>\n\nB"),
        {"messages": [{"role": "system", "content": "Be brief."}, *chat("x", "y")["messages"]]},
        *([] if family == "smollm2" else [support.tool_use({"city": "Tromsø <b>"})]),
    ]
    ours, theirs = load_tokenizer(folder, template), transformers.AutoTokenizer.from_pretrained(folder)
    for record in conversations:
        corpus = support.corpus_of(write_jsonl(tmp_path / "chat.jsonl", [record]), ours)
        examples = [record["messages"]]
        if family == "qwen3" and "<think>" in str(record):
            examples.insert(0, record["messages"][:2])  # its template cuts the reasoning of earlier turns
        expected = [
            theirs.apply_chat_template(messages, record.get("tools"), chat_template=template, return_dict=False)
            for messages in examples
        ]
        # The last newline is no target, and so is left out.
        assert corpus.ids.tolist() == [token for ids in expected for token in ids[:-1]]
