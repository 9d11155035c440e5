"""Windows, RoPE scalings, the hybrids and experts, against transformers and PEFT."""

import json

import bitsandbytes
import numpy as np
import peer
import peft
import pytest
import safetensors.torch
import support
import torch
import transformers
from support import FAMILIES, YARN, logged, read_tensors, write_jsonl

import jtrain
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.jobs.source import find_source, folder_model
from jtrain.kernels.nf4.format import dequantise
from jtrain.main import main
from jtrain.sampling.choice import Choice
from jtrain.sampling.scheduler import Request

IDS = np.random.default_rng(0).integers(0, 256, 2001).tolist()
SHORT = IDS[:100]
RELEASED = {name: model | {"multimodal": name.startswith("qwen3_5")} for name, model in FAMILIES.items()}
ODD_YARN = YARN | {"beta_fast": 16, "beta_slow": 2, "truncate": False, "mscale": 1.5, "mscale_all_dim": 0.5}
VARIANTS = {
    "linear RoPE": {
        "model_type": "llama",
        "rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4},
    },
    "every field of YaRN": {"model_type": "qwen3", "head_dim": 32, "rope_parameters": ODD_YARN},
    "any layers slide": FAMILIES["windows"]
    | {"sliding_window": 300, "layer_types": ["sliding_attention", "full_attention"]},
    "ministral": FAMILIES["mistral"] | {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16},
    "qwen3_5, text alone": FAMILIES["qwen3_5"]
    | {
        "num_hidden_layers": 8,
        "layer_types": None,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5, "attention_factor": 1.3},
    },
    "some dense layers": FAMILIES["qwen3_moe"]
    | {
        "mlp_only_layers": [0],
        "norm_topk_prob": False,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    "qwen3_5_moe, text alone": FAMILIES["qwen3_5_moe"],
}


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return peer.write_model(tmp_path_factory.mktemp(request.param), **RELEASED[request.param])


def assert_same_logits(folder, model, ids=SHORT):
    np.testing.assert_allclose(peer.our_logits(folder, ids), peer.logits(model, ids), atol=1e-4)


def load_whole(folder):
    """With the vision tower."""
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def as_its_card_says(folder):
    code = (folder / "README.md").read_text().split("```python")[1].split("```")[0]
    exec(code.replace('folder = "."', f"folder = {str(folder)!r}"), names := {})
    return names["model"]


def test_logits_at_2000_positions(family):
    assert_same_logits(family, peer.load(family), IDS)


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_of_variants(name, tmp_path):
    assert_same_logits(peer.write_model(tmp_path, **VARIANTS[name]), peer.load(tmp_path), IDS)


def test_32_greedy_tokens(family):
    """More prompts than slots, one of them twice, and some shorter than the convolution."""
    prompts = [IDS[:70], IDS[:1], IDS[:70], IDS[5:8], IDS[9:11], IDS[:70], IDS[20:21]]
    model, theirs = folder_model(str(family), {}), peer.load(family)
    layout = model.local_layout()
    requests = [Request(prompt, 32) for prompt in prompts]
    completions = model.sampler(layout).generate(model.load(layout), requests, Choice.of(0, 1, 0), batch_size=3)
    options = {"max_new_tokens": 32, "do_sample": False, "eos_token_id": [], "suppress_tokens": list(range(259, 272))}
    for prompt, completion in zip(prompts, sorted(completions, key=lambda each: each.number), strict=True):
        assert (
            completion.ids
            == theirs.generate(torch.tensor([prompt]), pad_token_id=271, **options)[0, len(prompt) :].tolist()
        )


def test_ten_steps_of_adamw_and_their_export(family, make_config, tmp_path):
    records = [{"input_ids": IDS[n : n + 20 + 5 * (n % 16)]} for n in range(0, 1000, 25)]
    records = [record | {"labels": record["input_ids"]} for record in records]
    train = write_jsonl(tmp_path / "train.jsonl", records)
    jtrain.fit(config := make_config(model__path=family, data__train=train, data__seq_len=128, training__shuffle=False))
    model, batches = peer.load(family), [records[first : first + 4] for first in range(0, 40, 4)]
    assert logged(config) == pytest.approx(
        peer.train(model, batches, model.parameters(), lr=1e-3, weight_decay=0), abs=1e-3
    )

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "out")]) == 0
    before, after = read_tensors(family), read_tensors(tmp_path / "out")
    support.assert_same_tensors(after, support.final_tensors(config))
    assert {name: x.shape for name, x in after.items()} == {name: x.shape for name, x in before.items()}
    for name in before:
        assert np.array_equal(before[name], after[name]) == name.startswith(("model.visual.", "mtp.")), name
    assert_same_logits(tmp_path / "out", peer.load(tmp_path / "out"))
    if "mtp.fc.weight" in before:
        assert_same_logits(tmp_path / "out", load_whole(tmp_path / "out"))
        assert (tmp_path / "out/preprocessor_config.json").read_text() == '{"patch_size": 2}'
    text = "e\u0301 a"  # the tokenizer class of Qwen's types would normalise it
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == byte_tokenizer().encode(text)


@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_an_adapter_reloads_in_peft_and_merges(family, make_config, tmp_path):
    targets = "all_linear,experts" if "moe" in family.name else "all_linear"
    jtrain.fit(make_config(model__path=family, lora__rank=2, lora__target_modules=targets, optimizer__lr=1e-2))
    final = tmp_path / "run/final"
    ours = peer.our_logits(final, SHORT)
    assert abs(ours - peer.our_logits(family, SHORT)).max() > 0.1
    assert main(["export", str(final), str(tmp_path / "merged"), "--merge"]) == 0
    models = [peer.load(final), peer.load(tmp_path / "merged"), as_its_card_says(final)]
    if "qwen3_5" in family.name:
        models.append(peft.PeftModel.from_pretrained(load_whole(family), final))
    for model in models:
        np.testing.assert_allclose(peer.logits(model, SHORT), ours, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3_5", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"], "use_rslora": True}),
        (
            "qwen3_5_moe",
            {"target_modules": "all-linear", "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
        ),
    ],
)
def test_pefts_own_adapters_load(name, options, tmp_path):
    base = peer.load(peer.write_model(tmp_path / "base", **RELEASED[name]))
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **options))
    model.save_pretrained(tmp_path / "adapter")
    assert_same_logits(tmp_path / "adapter", model)


@pytest.mark.parametrize("name", ["qwen3_moe", "qwen3_5_moe"])
def test_the_balance_loss_and_its_gradient_over_two_micro_batches(name, make_config, data, tmp_path):
    folder = peer.write_model(tmp_path / "model", **FAMILIES[name], output_router_logits=True, router_aux_loss_coef=0.5)
    shape = {"data__batch_size": 5, "training__gradient_accumulation": 2}
    jtrain.fit(config := make_config(model__path=folder, **shape | support.PLAIN_SGD))
    model, records = peer.load(folder), support.read_jsonl(data)
    ids, labels = (
        torch.nn.utils.rnn.pad_sequence([torch.tensor(r[field]) for r in records], True, -100)
        for field in ("input_ids", "labels")
    )
    outputs = model(ids.clamp(0), attention_mask=ids >= 0, labels=labels)
    outputs.loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    (step,) = support.events(config, "step")
    assert (step["loss"], step["scalars"]["aux_loss"]) == pytest.approx(
        (outputs.loss.item(), outputs.aux_loss.item()), abs=1e-4
    )
    torch.testing.assert_close(peer.load(tmp_path / "run/final").state_dict(), model.state_dict(), atol=1e-4, rtol=0)


def test_an_adapters_model_card_restores_the_window_and_routing_of_its_config(make_config, tmp_path):
    base = peer.write_model(tmp_path / "base", **FAMILIES["qwen3_moe"])
    changes = {"use_sliding_window": True, "sliding_window": 5, "num_experts_per_tok": 3, "norm_topk_prob": False}
    (tmp_path / "own.json").write_text(json.dumps(json.loads((base / "config.json").read_text()) | changes))
    lora = {"lora__rank": 2, "lora__target_modules": "experts.gate_up_proj,experts.down_proj", "optimizer__lr": 1e-2}
    jtrain.fit(make_config(model__path=base, model__config=tmp_path / "own.json", **lora))
    ours = peer.stored_logits(find_source(tmp_path / "run").model({}), SHORT)
    np.testing.assert_allclose(peer.logits(as_its_card_says(tmp_path / "run/final"), SHORT), ours, atol=1e-4)


def test_experts_and_a_vision_tower_that_bitsandbytes_has_quantised(tmp_path):
    folder = peer.write_model(tmp_path / "model", **RELEASED["qwen3_5_moe"])
    tensors, dense = safetensors.torch.load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name or "linear_fc2.weight" in name]:
        codes, state = bitsandbytes.functional.quantize_4bit(tensors[name], blocksize=64, quant_type="nf4")
        dense[name] = bitsandbytes.functional.dequantize_4bit(codes, state).numpy()
        tensors |= {name: codes} | {f"{name}.{part}": x.clone() for part, x in state.as_dict(packed=True).items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    base, name = folder_model(str(folder), {}).base, "model.layers.1.mlp.experts.down_proj"
    expected = [dense[f"model.language_model.layers.1.mlp.experts.{n}.down_proj.weight"] for n in range(8)]
    np.testing.assert_allclose(dequantise(base.read_nf4(name, double=False)), expected, atol=1e-7)
    name = "model.visual.blocks.0.mlp.linear_fc2.weight"
    np.testing.assert_allclose(dict(base.untrained_tensors())[name], dense[name], atol=1e-7)
