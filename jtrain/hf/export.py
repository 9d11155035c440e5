"""The parts of an exported model folder: its configs for transformers 4 and 5, its tensors, and its model card."""

import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import yaml

from jtrain import messages
from jtrain.config.schema import SAMPLE_DATA
from jtrain.errors import TrainingError
from jtrain.files import write_json
from jtrain.hf import adapter
from jtrain.hf.load import TABLES, Pretrained, expert_parts, file_tensors
from jtrain.hf.safetensors import IN_MULTIMODAL, is_finite, require_finite
from jtrain.kernels.nf4.format import dequantise
from jtrain.messages import one_line
from jtrain.models.architecture import parse_architecture
from jtrain.models.families import FAMILIES, unwrapped, wrapped
from jtrain.models.lora import LoraSpec, by_expert
from jtrain.models.rope import rope_fields
from jtrain.models.spec import ModelSpec
from jtrain.parameters import Kind, Weights


def write_model_config(folder: Path, config: Mapping[str, Any], dtype: np.dtype) -> None:
    arch, (text, wrapper) = parse_architecture(config, "config.json"), unwrapped(config)
    written = text | {"num_key_value_heads": arch.kv_heads}
    if not FAMILIES[arch.family].is_hybrid:  # only transformers 5 has those, and reads their RoPE as it is
        written |= rope_fields(arch.rope_theta, arch.rope_scaling)
    if arch.experts:  # version 4 reads only this spelling, and version 5 either
        written["num_experts"] = arch.experts.count
        written.pop("num_local_experts", None)
    written["architectures"] = [FAMILIES[arch.family].class_name]
    written["dtype"] = written["torch_dtype"] = dtype.name  # as transformers 5 and 4 spell it
    written.pop("quantization_config", None)  # what we write is dense
    whole = wrapped(written, wrapper)
    whole.pop("transformers_weights", None)  # the name of the base's file
    write_json(folder / "config.json", whole)


def listed_stop_ids(generation_config: Mapping[str, Any]) -> list[int]:
    listed = generation_config.get("eos_token_id")
    return [] if listed is None else listed if isinstance(listed, list) else [listed]


def write_generation_config(folder: Path, base: Mapping[str, Any], stop_ids: Iterable[int], pad_id: int) -> None:
    """Keeps the base model's settings, and adds the tokens that the training data ends on."""
    config = {"pad_token_id": pad_id, **base, "eos_token_id": list(dict.fromkeys([*stop_ids, *listed_stop_ids(base)]))}
    config.pop("_from_model_config", None)  # with it, transformers may prefer config.json's stop token
    write_json(folder / "generation_config.json", config)


def rounded(name: str, tensor: np.ndarray, dtype: np.dtype, stochastic: bool) -> np.ndarray:
    """`stochastic` rounds to either bf16 neighbour, the nearer the likelier, and the same way every time.

    A fine-tune starts exactly on bf16 values and often moves by less than half the gap to the next. Rounding to the
    nearest would take all such weights back to where they began.
    """
    if name == TABLES[0] and not is_finite(tensor) and any(map(is_finite, tensor)):
        # A base may come with such rows, and works as long as their tokens do not occur.
        messages.warn(f"Some rows of {name} are not finite, and are written as they are.")
        return tensor.astype(dtype, copy=False)
    require_finite(name, tensor)
    if stochastic and dtype == ml_dtypes.bfloat16 and tensor.dtype == np.float32:
        result = _to_either_neighbour(name, tensor).view(dtype)
    else:
        with np.errstate(over="ignore"):
            result = tensor.astype(dtype, copy=False)
    if result is not tensor and not is_finite(result):
        raise TrainingError(f"{name} has values that {result.dtype} cannot hold. Export the run with --dtype=float32.")
    return result


def _to_either_neighbour(name: str, tensor: np.ndarray) -> np.ndarray:
    noise = np.random.default_rng(zlib.crc32(name.encode())).integers(0, 1 << 16, tensor.shape, np.uint16)
    bits = tensor.view(np.uint32) + noise
    bits >>= 16
    return bits.astype(np.uint16)


def as_stored(
    named: Iterable[tuple[str, np.ndarray]], base: Pretrained | None, is_multimodal: bool
) -> Iterator[tuple[str, np.ndarray]]:
    """A whole model's tensors for its files: laid out as those of `base`, and followed by its untrained ones.

    Experts are otherwise written one by one, which every version of transformers reads.
    """
    for name, tensor in named:
        pieces, parts = {name: tensor}, expert_parts(name, tensor.shape)
        if parts and not (is_multimodal and base and base.holds_fused(name)):
            pieces = dict(zip(parts, tensor.reshape(len(parts), -1, tensor.shape[-1]), strict=True))
        yield from ((in_multimodal(part) if is_multimodal else part, piece) for part, piece in pieces.items())
    yield from base.untrained_tensors() if base else ()


def in_multimodal(name: str) -> str:
    """The name of a language model's tensor, or of its adapter's, inside a multimodal model."""
    return re.sub(r"^(base_model\.model\.)?model\.(?!lm_head)", rf"\1{IN_MULTIMODAL}", name)


def merged_tensors(
    spec: ModelSpec, base: Pretrained, adapter: Weights, double_quantised: bool | None
) -> Iterator[tuple[str, np.ndarray]]:
    """The base with the adapter folded in. Unless `double_quantised` is None, it is the NF4 base of training."""
    assert spec.lora is not None
    trained = dict(file_tensors(adapter, spec.parameters))
    for name, parameter in spec.base.items():
        for layer, file_name in enumerate(parameter.file_names):
            if double_quantised is not None and parameter.is_projection:
                tensor = np.asarray(dequantise(base.read_nf4(file_name, double_quantised)))
            else:
                tensor = base.read(file_name)
            parts = {x.kind: trained[x.file_names[layer]] for x in spec.adapters.values() if x.adapts == name}
            if Kind.LORA_A in parts and parameter.kind == Kind.EXPERTS:
                own = spec.lora.of_experts(file_name.rpartition(".")[2])
                a_eri, b_eor = by_expert(parts[Kind.LORA_A], parts[Kind.LORA_B], own.rank)
                tensor = tensor.astype(np.float32) + own.scale * b_eor @ a_eri
            elif Kind.LORA_A in parts:
                tensor = tensor.astype(np.float32) + spec.lora.scale * parts[Kind.LORA_B] @ parts[Kind.LORA_A]
            if Kind.TOKEN_ROWS in parts:
                tensor = tensor.astype(np.float32)
                tensor[list(spec.lora.token_ids)] = parts[Kind.TOKEN_ROWS]
            yield file_name, tensor


def write_model_card(
    folder: Path, config: Mapping[str, Any], facts: Mapping[str, Any], usage: str, is_adapter: bool, is_of_a_run: bool
) -> None:
    """From a run's resolved `config`, and `facts` by their labels. Cards get published, so paths are cut to names."""
    model, data, lora, training = (config[section] for section in ("model", "data", "lora", "training"))
    from_scratch, on_hub = model["init"] == "random", model["revision"] is not None
    header: dict[str, Any] = {
        "library_name": "peft" if is_adapter else "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["jtrain"],
    }
    if on_hub and not from_scratch:
        header["base_model"] = one_line(model["path"])
    method = "from scratch" if from_scratch else "full fine-tune"
    if lora["rank"]:
        method = f"{'QLoRA (NF4)' if lora['quantize_base'] else 'LoRA'}, rank {lora['rank']}"
    base_name = model["path"] if on_hub else Path(model["path"] or "").name
    rows = {
        "Base model": None if from_scratch else base_name,
        "Revision": model["revision"],
        "Method": method if is_of_a_run or lora["rank"] else None,
    }
    title, origin = base_name, "Exported"
    if is_of_a_run:
        title, origin, optimizer = Path(training["output_dir"]).name, "Trained", config["optimizer"]
        sources = [part["data"] for part in training["curriculum"] or data["mixture"]] or [data["train"]]
        rows |= {
            "Data": ", ".join(_data_name(name) for name in sources),
            "Sequences in a step": data["batch_size"] * training["gradient_accumulation"],
            "Longest sequence": data["seq_len"],
            "Optimiser": f"{optimizer['name']}, rate {optimizer['lr']:g}, {training['lr_scheduler']}",
        }
    rows |= facts
    table = "".join(f"| {label} | {_cell(value)} |\n" for label, value in rows.items() if value is not None)
    (folder / "README.md").write_text(
        f"---\n{yaml.safe_dump(header)}---\n\n# {_cell(title)}\n\n"
        f"{origin} with jtrain.\n\n| | |\n|---|---|\n{table}\n{usage}",
        encoding="utf-8",
    )


def model_usage() -> str:
    return _loading(
        ["transformers"], ['model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto")']
    )


def adapter_usage(spec: LoraSpec, config: Mapping[str, Any], model_config: Mapping[str, Any], precision: str) -> str:
    """How to load and serve an adapter. PEFT alone would take the base's config, precision and stop tokens.

    Only numbers go into the code, and no text of the user's.
    """
    arch = parse_architecture(model_config, "config.json")
    fields = rope_fields(arch.rope_theta, arch.rope_scaling)
    if FAMILIES[arch.family].is_hybrid:  # only transformers 5 has those
        fields = {
            "rope_parameters": fields["rope_parameters"] | {"partial_rotary_factor": arch.rotary_dim / arch.head_dim}
        }
    if adapter.changes_base_config(config):
        fields |= {
            "num_hidden_layers": arch.layers,
            "num_attention_heads": arch.heads,
            "num_key_value_heads": arch.kv_heads,
            "head_dim": arch.head_dim,
            "max_position_embeddings": arch.max_positions,
            "rms_norm_eps": arch.norm_eps,
            "tie_word_embeddings": arch.tied,
        }
        if unwrapped(model_config)[0].get("layer_types") or FAMILIES[arch.family].has_window_switch or arch.delta_net:
            fields |= {"layer_types": list(arch.all_layer_types)}
        if FAMILIES[arch.family].windows != "none":
            fields |= {"sliding_window": arch.window, "use_sliding_window": arch.window is not None}
        if arch.experts:
            fields |= {"num_experts_per_tok": arch.experts.per_token, "norm_topk_prob": arch.experts.renormalises}
    elif arch.rope_scaling is None:
        fields.pop("rope_scaling", None)  # transformers 5 warns of the name
    lines = [
        "adapter = peft.PeftConfig.from_pretrained(folder)",
        "name, revision = adapter.base_model_name_or_path, adapter.revision",
        "config = transformers.AutoConfig.from_pretrained(name, revision=revision)",
        "config.get_text_config().update({  # as in training, whichever version of transformers saved the base",
        *(f"    {name!r}: {value!r}," for name, value in fields.items()),
        "})",
    ]
    options = 'revision=revision, config=config, dtype="auto"'
    if config["lora"]["quantize_base"]:
        compute = precision if precision in ("float32", "float16") else "bfloat16"
        lines += [
            "nf4 = transformers.BitsAndBytesConfig(",
            f'    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype="{compute}",',
            f"    bnb_4bit_use_double_quant={bool(config['lora']['double_quantize'])},",
            ")",
        ]
        options += ", quantization_config=nf4"
    lines.append(f"base = transformers.AutoModelForCausalLM.from_pretrained(name, {options})")
    if spec.token_ids:
        lines.append(f"base.resize_token_embeddings({arch.vocab_size}, mean_resizing=False)")
    lines += [
        "base.generation_config = transformers.GenerationConfig.from_pretrained(folder)  # it has the stop tokens",
        "model = peft.PeftModel.from_pretrained(base, folder)",
    ]
    return f"{_loading(['peft', 'transformers'], lines)}\n## vLLM\n\n{_serving(spec, config)}"


def _loading(packages: list[str], lines: list[str]) -> str:
    code = [
        *(f"import {package}" for package in packages),
        "",
        'folder = "."  # this folder, or its Hub id',
        "tokenizer = transformers.AutoTokenizer.from_pretrained(folder)",
        *lines,
    ]
    return "## Loading\n\n```python\n" + "\n".join(code) + "\n```\n"


def _serving(spec: LoraSpec, config: Mapping[str, Any]) -> str:
    merge = "`jtrain export RUN_DIR OUT_DIR --merge`"
    obstacle = adapter.vllm_obstacle(spec, config)
    if obstacle:
        return f"vLLM cannot serve this adapter, because {obstacle}. Serve the result of {merge} instead.\n"
    text = f"In this folder, with the base model for `BASE`:\n\n```sh\n{adapter.vllm_command(spec.rank)}\n```\n"
    if config["lora"]["quantize_base"]:
        text += f"\nThe adapter was trained on the base in NF4. For exactly that model, serve the result of {merge}.\n"
    return text


def _data_name(name: str) -> str:
    if name == SAMPLE_DATA:
        return "jtrain's model-written sample"
    return name if name.startswith("hf://") else Path(name).name


def _cell(value: Any) -> str:
    if isinstance(value, int | float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.4f}"
    return re.sub(r"[\\`*_\[\]<>|&]", r"\\\g<0>", one_line(value))
