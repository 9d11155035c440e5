"""Tiny models, data and runs."""

import copy
import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jtrain
from jtrain.config.keys import KEYS, flatten, to_settings
from jtrain.config.loading import override
from jtrain.data.corpus import Spans, load_corpus
from jtrain.data.packing import NO_TARGET, Batch, Sequences, SourceSequences
from jtrain.data.preprocess import Preprocessor
from jtrain.data.record_forms import Columns
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.jobs.language_step import StepBuilder
from jtrain.jobs.objective import make_objective
from jtrain.kernels.attention.dispatch import load_attention
from jtrain.kernels.experts.dispatch import load_experts
from jtrain.kernels.gpus import Hardware
from jtrain.memory.policy import MemoryPolicy
from jtrain.models.architecture import parse_architecture
from jtrain.models.decoder import ForwardPass
from jtrain.models.spec import spec_of
from jtrain.parameters import file_shapes

ROOT = Path(__file__).parents[1]

QWEN2 = {
    "model_type": "qwen2",
    "vocab_size": 272,  # more than the tokenizer's 259, as in Qwen's own files
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e4,
    "tie_word_embeddings": True,
}
QWEN_05B = QWEN2 | {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "max_position_embeddings": 32768,
}
QWEN_15B = QWEN_05B | {
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
}
QWEN_7B = QWEN_15B | {
    "vocab_size": 152064,
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
LLAMA_8B = QWEN_7B | {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}

QWEN3_30B = QWEN2 | {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}
QWEN3_5_9B = QWEN2 | {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
}
QWEN3_5_27B = QWEN3_5_9B | {
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_hidden_layers": 64,
    "num_attention_heads": 24,
    "linear_num_value_heads": 48,
}

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
_HYBRID = {
    "model_type": "qwen3_5_text",
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "tie_word_embeddings": False}
FAMILIES = {
    "windows": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1, "rope_parameters": YARN},
    "mistral": {"model_type": "mistral", "sliding_window": 7, "tie_word_embeddings": False},
    "qwen3_5": _HYBRID,
    "qwen3_moe": _EXPERTS | {"model_type": "qwen3_moe", "norm_topk_prob": True},
    "qwen3_5_moe": _HYBRID | _EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64},
}
"""Changes to `QWEN2`."""

METHODS = {
    "full": {"optimizer__weight_decay": 0.1, "tracking__sample_prompts": "hi", "tracking__sample_tokens": 4},
    "qlora": {
        "lora__rank": 4,
        "lora__quantize_base": True,
        "lora__double_quantize": True,
        "data__add_tokens": "<|im_end|>",
    },
}
OBJECTIVES = {
    "dpo": {"objective__sft_weight": 0.2, "training__gradient_accumulation": 2},
    "distill": METHODS["qlora"] | {"data__add_tokens": (), "objective__quantize_teacher": True},
    "on_policy": {"lora__rank": 4},
    "grpo": {"objective__beta": 0.1, "objective__iterations": 2, "objective__prompts_per_step": 5},
}
PLAIN_SGD = {"optimizer__name": "sgd", "optimizer__lr": 1, "training__grad_clip": 0}


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"needs {name}, which is not part of the repository")
    return path


def write_model(folder, seed=0, dtype=np.float32, **changes):
    """A Qwen2 folder as transformers writes one, with no weight at a value that could hide a fault."""
    config, random = QWEN2 | changes, np.random.default_rng(seed)
    width, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    kv = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {
        "input_layernorm.weight": (width,),
        "post_attention_layernorm.weight": (width,),
        "self_attn.o_proj.weight": (width, width),
        "mlp.gate_proj.weight": (mlp, width),
        "mlp.up_proj.weight": (mlp, width),
        "mlp.down_proj.weight": (width, mlp),
    }
    for name, outputs in (("q", width), ("k", kv), ("v", kv)):
        layer |= {f"self_attn.{name}_proj.weight": (outputs, width), f"self_attn.{name}_proj.bias": (outputs,)}
    shapes = {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    shapes |= {"model.embed_tokens.weight": (vocab, width), "model.norm.weight": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (vocab, width)
    tensors = {name: (("norm" in name) + 0.1 * random.standard_normal(s)).astype(dtype) for name, s in shapes.items()}
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(folder)
    return folder


def write_family(folder, family, seed=0, **changes):
    """A model of any family, with the tensors that jtrain asks for. The peers' tests have transformers write them."""
    config, random = QWEN2 | FAMILIES[family] | changes, np.random.default_rng(seed)
    arch = parse_architecture(config, "")
    tensors = {
        name: _random_weight(random, name, shape, arch) for name, shape in file_shapes(spec_of(arch, None).base).items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    byte_tokenizer().save(folder)
    return folder


def _random_weight(random, name, shape, arch):
    """A delta net decays slowly enough for its state to matter."""
    mean = -2 if "A_log" in name else "linear_attn.norm" in name or ("norm" in name and not arch.norm_offset)
    return mean + (0.5 if "conv1d" in name else 0.1) * random.standard_normal(shape, np.float32)


def read_tensors(folder):
    return {k: v for path in Path(folder).glob("*.safetensors") for k, v in safetensors.numpy.load_file(path).items()}


def positions_of(*sequences):
    """A document is a length, or a tuple of the lengths of a prompt and its replies."""

    def of_document(prompt, *replies):
        return np.concatenate([np.arange(prompt), *(prompt + np.arange(length) for length in replies)])

    return np.array([np.concatenate([of_document(*np.ravel(x)) for x in row]) for row in sequences], np.int32)


def paths_of(row):
    """For one sequence of `positions_of`: the indices of each document, or of each reply with its prompt."""
    start = 0
    for prompt, *replies in map(np.ravel, row):
        shared, start = np.arange(start, start + prompt), start + prompt
        for length in replies or [0]:
            yield np.concatenate([shared, np.arange(start, start + length)])
            start += length


def write_jsonl(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def ragged_records(count, seed=0):
    """Pre-tokenised, with lengths and numbers of targets that all differ."""
    random, records = np.random.default_rng(seed), []
    for _ in range(count):
        ids = random.integers(0, 256, random.integers(4, 33)).tolist()
        prompt = int(random.integers(1, len(ids)))
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return records


def chat(*turns):
    return {"messages": [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(turns)]}


def tool_use(arguments, parameter="city"):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Rain?"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "SUNNY"},
        {"role": "assistant", "content": "No."},
    ]
    tool = {"type": "function", "function": {"name": "weather", "parameters": {parameter: {"type": "string"}}}}
    return {"messages": messages, "tools": [tool]}


def corpus_of(path, tokenizer, columns=(), vocab_size=None, encoding=None, **options):
    return load_corpus(
        [path], Preprocessor(Columns(*columns), tokenizer, vocab_size or tokenizer.size, **options), encoding
    )


def sequences_of(corpus, seq_len, pack=None):
    return Sequences([SourceSequences("data", corpus, Spans.of(corpus), seq_len, pack)], seq_len)


def make_config(model, data, output_dir, **changes):
    config = jtrain.default_config()
    usual = {
        "model__path": model,
        "data__train": data,
        "data__batch_size": 4,
        "data__seq_len": 32,
        "data__packing": False,
        "optimizer__lr": 1e-3,
        "training__lr_scheduler": "constant",
        "training__output_dir": output_dir,
    }
    override(config, {name.replace("__", "."): value for name, value in (usual | changes).items()})
    return config


def step_builder(devices, model=QWEN2, steps=1, base_dtype=np.float32, loss=None, **changes):
    """For a step with no files behind it. `model` is a `config.json`."""
    usual = {"memory__remat": "full", "memory__offload": "none"}
    settings = to_settings(make_config("unused", "unused", "unused", **usual | changes))
    arch, objective = parse_architecture(model, ""), make_objective(settings, loss)
    return StepBuilder(settings, arch, (), objective, devices, settings.data.seq_len, steps, np.dtype(base_dtype))


def step_inputs(built):
    """Random weights, and a batch whose sequences each hold two documents and have some targets."""
    random, shape = np.random.default_rng(0), built.step.batch.tokens.shape
    weights = {
        name: _random_weight(random, name, parameter.shape, built.arch)
        for name, parameter in built.spec.parameters.items()
    }
    tokens, targets = random.integers(0, 256, (2, *shape), np.int32)
    positions = np.broadcast_to(np.arange(shape[-1], dtype=np.int32) % (shape[-1] - 9), shape)
    targets = np.where(random.random(shape) < 0.8, targets, NO_TARGET)
    return weights, Batch(tokens, positions, targets, np.zeros(built.step.batch.serials.shape, np.int32))


def take_step(built, weights, batch):
    """By how much each weight has fallen, and the metrics."""
    step = built.step

    def only(shapes):
        return {name: weights[name] for name in shapes}

    trainable, frozen = (
        jax.tree.map(lambda like, x: jax.device_put(x.copy(), like.sharding), shapes, only(shapes))
        for shapes in (step.state.weights, step.frozen)
    )
    state = step.first_state(trainable, {})
    state, metrics = built.compiled(state, frozen, step.layout.put_batch(batch), np.int32(len(batch.tokens)))
    return {name: weights[name] - np.asarray(x) for name, x in state.weights.items()}, metrics


def plain_logits(model, batch):
    cpu = Hardware("cpu", None)
    forward = ForwardPass(load_attention("xla", cpu), jnp.dtype("float32"), 0, experts=load_experts("xla", cpu))
    return model.head(forward.dtype).logits(forward.hidden_states(model, batch))


def plain_log_probs(spec, weights, batch):
    """Of the targets, from the whole logits of the whole step at once."""
    model, flat = spec.model(weights), jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), batch)
    log_probs = jax.nn.log_softmax(plain_logits(model, flat))
    return log_probs[np.arange(flat.targets.size), flat.targets.ravel()].reshape(batch.targets.shape)


def change_remat(monkeypatch, **changes):
    """No key asks for unrolling or for a number of tiles."""
    usual = MemoryPolicy.remat.func
    monkeypatch.setattr(MemoryPolicy, "remat", property(lambda policy: dataclasses.replace(usual(policy), **changes)))


def variant(config, output_dir, **changes):
    config = copy.deepcopy(config)
    override(config, {name.replace("__", "."): value for name, value in changes.items()})
    config.training.output_dir = str(output_dir)
    return config


def flags(config):
    return [f"--config.{name}={value}" for name, value in flatten(config.to_dict()) if value != KEYS[name].default]


def events(config, kind):
    return [e for e in read_jsonl(Path(config.training.output_dir) / "training_log.jsonl") if e["type"] == kind]


def logged(config, field="loss"):
    """A field of each step. Where a step appears twice, the last one counts."""
    return list({event["step"]: event[field] for event in events(config, "step")}.values())


def final_tensors(config):
    return read_tensors(Path(config.training.output_dir) / "final")


def train_until(config, step):
    with jtrain.build(config) as trainer:
        for report in trainer.steps():
            if report.step == step:
                break
        trainer.save()


def assert_same_tensors(actual, expected, atol=0.0):
    assert actual.keys() == expected.keys() and actual
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], atol=atol, rtol=0, err_msg=name)


def assert_same_run(config, reference):
    for field in ("loss", "grad_norm", "targets", "tokens"):
        assert logged(config, field) == pytest.approx(logged(reference, field), abs=1e-5)
    assert_same_tensors(final_tensors(config), final_tensors(reference), atol=1e-5)


def token_pairs(count, seed=0, longest=9):
    """Preference pairs of token ids, whose parts all differ in length."""
    random = np.random.default_rng(seed)
    names = ("prompt_ids", "chosen_ids", "rejected_ids")
    return [
        {name: random.integers(0, 256, random.integers(1, longest)).tolist() for name in names} for _ in range(count)
    ]


def questions(count):
    return [{"prompt": f"Say {'a' * (number % 4)}{number}"} for number in range(count)]


def low_tokens(completion_ids):
    """A reward that a random model's completions differ in."""
    return [sum(token < 128 for token in ids) / 4 for ids in completion_ids]


def objective_config(name, base, folder, **changes):
    """A tiny run of an objective, with validation. `on_policy` stands for that kind of distillation."""
    folder.mkdir(exist_ok=True)
    records = token_pairs if name in ("dpo", "simpo", "orpo") else ragged_records if name == "distill" else questions
    train, val = write_jsonl(folder / "train.jsonl", records(14)[4:]), write_jsonl(folder / "val.jsonl", records(4))
    usual = {"objective__name": name, "data__val": val, "data__packing": True, "training__max_steps": 3}
    usual |= {"data__batch_size": 2, "optimizer__eps": 1e-5, "data__chat_template": "none"}
    if name in ("distill", "on_policy"):
        teacher = write_model(folder / "teacher", seed=1, hidden_size=128, num_hidden_layers=1, vocab_size=288)
        usual |= {
            "objective__name": "distill",
            "objective__teacher": teacher,
            "objective__on_policy": name != "distill",
        }
    if name in ("grpo", "on_policy"):
        usual |= {"generation__max_new_tokens": 6}
    if name == "grpo":
        usual |= {"objective__rewards": [f"{__file__}:low_tokens"], "objective__generations": 4}
    return make_config(base, train, folder / "run", **usual | changes)


def assert_same_objective(config, reference):
    assert_same_run(config, reference)
    for kind in ("step", "eval"):
        for ours, theirs in zip(events(config, kind), events(reference, kind), strict=True):
            expected = {name: x for name, x in theirs["scalars"].items() if not name.startswith("gradient_")}
            assert {name: ours["scalars"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
