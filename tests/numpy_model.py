"""Qwen2, Qwen3 and Llama in float64 NumPy, read from a model folder. It shares no code with jtrain."""

import json

import numpy as np
from support import read_tensors


def rope_frequencies(config, size):
    """Llama 3 divides the slow ones by `factor`, keeps the fast ones, and blends those between."""
    frequencies = config["rope_theta"] ** (-np.arange(0, size, 2) / size)
    scaling = config.get("rope_scaling")
    if not scaling:
        return frequencies
    turns = scaling["original_max_position_embeddings"] * frequencies / (2 * np.pi)
    kept = np.interp(turns, [scaling["low_freq_factor"], scaling["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / scaling["factor"])


def logits(folder, ids, tensors=None):
    """Biases, the norms of queries and keys, and an untied head are used wherever there are tensors for them."""
    config = json.loads((folder / "config.json").read_text())
    weights = {name: tensor.astype(np.float64) for name, tensor in (tensors or read_tensors(folder)).items()}
    length, heads = len(ids), config["num_attention_heads"]
    size = config.get("head_dim") or config["hidden_size"] // heads
    turn = np.exp(1j * np.arange(length)[:, None, None] * rope_frequencies(config, size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def rotate(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turn
        return np.concatenate([turned.real, turned.imag], -1)

    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{i}" for i in range(config["num_hidden_layers"])):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (linear(h, f"{layer}.self_attn.{name}_proj").reshape(length, -1, size) for name in "qkv")
        if f"{layer}.self_attn.q_norm.weight" in weights:
            q, k = norm(q, f"{layer}.self_attn.q_norm"), norm(k, f"{layer}.self_attn.k_norm")
        k, v = (np.repeat(array, heads // array.shape[1], axis=1) for array in (k, v))
        shares = np.exp(np.einsum("qhd,khd->hqk", rotate(q), rotate(k)) / np.sqrt(size)) * np.tri(length)
        mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
        x = x + linear(mixed.reshape(length, -1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate = linear(h, f"{layer}.mlp.gate_proj")
        x = x + linear(gate * (1 + np.tanh(gate / 2)) / 2 * linear(h, f"{layer}.mlp.up_proj"), f"{layer}.mlp.down_proj")
    return norm(x, "model.norm") @ weights.get("lm_head.weight", weights["model.embed_tokens.weight"]).T


def mean_loss(folder, records, tensors=None):
    """Over all targets of pre-tokenised records, each run on its own."""
    losses = []
    for record in records:
        scores = logits(folder, record["input_ids"], tensors)
        labels = record.get("labels", record["input_ids"])
        losses += [np.log(np.exp(scores[i]).sum()) - scores[i, y] for i, y in enumerate(labels[1:]) if y != -100]
    return np.mean(losses)
