"""Where Qwen3 and Llama differ from Qwen2, against the NumPy reference."""

import json

import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support

from jtrain.main import main

TOLERANCE = 1e-5
LLAMA_3_ROPE = {  # of a head's eight frequencies, one is kept, two are blended and five are divided
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
ATTENTION, MLP = (*QKV, "self_attn.o_proj"), ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

# The changes to the tiny Qwen2's config, and the projections to which transformers then gives a bias.
MODELS = {
    "qwen2, untied": ({"tie_word_embeddings": False}, QKV),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32}, ()),
    "qwen3, biases": ({"model_type": "qwen3", "head_dim": 8, "attention_bias": True}, ATTENTION),
    "llama 3": ({"model_type": "llama", "rope_scaling": LLAMA_3_ROPE, "tie_word_embeddings": False}, ()),
    "llama, biases": ({"model_type": "llama", "attention_bias": True, "mlp_bias": True}, ATTENTION + MLP),
}


def write_model(folder, changes, biased):
    config = json.loads((support.write_model(folder, **changes) / "config.json").read_text())
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head_dim = config.get("head_dim", hidden // heads)
    q, kv = heads * head_dim, config["num_key_value_heads"] * head_dim
    sizes = [(q, hidden), (kv, hidden), (kv, hidden), (hidden, q), (mlp, hidden), (mlp, hidden), (hidden, mlp)]
    matrices = dict(zip(ATTENTION + MLP, sizes, strict=True))
    shapes = {f"{name}.weight": shape for name, shape in matrices.items()}
    shapes |= {f"{name}.bias": matrices[name][:1] for name in biased}
    if config["model_type"] == "qwen3":
        shapes |= {"self_attn.q_norm.weight": (head_dim,), "self_attn.k_norm.weight": (head_dim,)}

    tensors = {name: tensor for name, tensor in support.read_tensors(folder).items() if "_proj" not in name}
    random = np.random.default_rng(1)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in shapes.items():
            tensors[f"model.layers.{layer}.{name}"] = np.float32(("norm" in name) + 0.1 * random.standard_normal(shape))
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


@pytest.mark.parametrize("model", MODELS)
def test_the_loss_is_the_references(model, make_config, data, tmp_path, capsys):
    folder, records = write_model(tmp_path / "model", *MODELS[model]), support.read_jsonl(data)
    config = make_config(model__path=folder, data__val=data, data__packing=True)
    assert main(["eval", *support.flags(config), "--json"]) == 0
    expected = numpy_model.mean_loss(folder, records)
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("model", MODELS)
def test_leaving_out_any_one_difference_would_show_in_the_loss(model, data, tmp_path):
    changes, biased = MODELS[model]
    folder, records = write_model(tmp_path, changes, biased), support.read_jsonl(data)
    tensors, expected = support.read_tensors(folder), numpy_model.mean_loss(folder, records)

    losses = {}
    for part in (*(f"{name}.bias" for name in biased), "q_norm", "lm_head"):
        rest = {name: tensor for name, tensor in tensors.items() if part not in name}
        if len(rest) < len(tensors):
            losses[part] = numpy_model.mean_loss(folder, records, rest)
    for field in LLAMA_3_ROPE.keys() - {"rope_type"} if "rope_scaling" in changes else ():
        other = {"rope_scaling": LLAMA_3_ROPE | {field: 2 * LLAMA_3_ROPE[field]}}
        (folder / "config.json").write_text(json.dumps(support.QWEN2 | changes | other))
        losses[field] = numpy_model.mean_loss(folder, records)
    assert losses and {name: loss for name, loss in losses.items() if abs(loss - expected) < 5 * TOLERANCE} == {}
