"""A model in llama.cpp's terms: which ones it computes as we do, their metadata, and their tensors."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import gguf
import numpy as np
from gguf import MODEL_ARCH

from jtrain import messages
from jtrain.errors import UserError
from jtrain.models.architecture import FULL, LINEAR, Architecture, DeltaNetSizes, ExpertSizes
from jtrain.models.families import FAMILIES
from jtrain.models.rope import LinearScaling, Llama3Scaling, YarnScaling


class _Family(NamedTuple):
    """What llama.cpp's code for one architecture expects."""

    architecture: MODEL_ARCH
    has_biases: bool = False
    reads_head_dim: bool = True
    reads_rope_factors: bool = False
    rotates_neighbours: bool = False
    """Its RoPE pairs neighbouring dimensions of a head, where transformers pairs the two halves."""


_LLAMA = _Family(MODEL_ARCH.LLAMA, has_biases=True, reads_rope_factors=True, rotates_neighbours=True)
_FAMILIES = {
    "qwen2": _Family(MODEL_ARCH.QWEN2, has_biases=True, reads_head_dim=False),
    "qwen3": _Family(MODEL_ARCH.QWEN3),
    "qwen3_moe": _Family(MODEL_ARCH.QWEN3MOE),
    "qwen3_5_text": _Family(MODEL_ARCH.QWEN35),
    "qwen3_5_moe_text": _Family(MODEL_ARCH.QWEN35MOE),
    "llama": _LLAMA,
    "mistral": _LLAMA,
    "ministral": _LLAMA,
}
_MOST_EXPERTS = 512

# Tiny, and an error in them picks another expert or adds up over all later tokens. ggml convolves only in f32.
_IN_F32 = ("mlp.gate.weight", "in_proj_a.weight", "in_proj_b.weight", "conv1d.weight")
_RENAMED = {"linear_attn.dt_bias": "linear_attn.dt_proj.bias", "experts.down_proj": "experts.down_proj.weight"}
"""Ends of names, as the `gguf` package knows them."""


def require_supported(arch: Architecture) -> None:
    """Refuses a model that llama.cpp would not load, or would compute in another way."""
    if arch.family not in _FAMILIES:
        raise UserError(f"jtrain cannot write a model of type {arch.family} for llama.cpp. Use --format=hf.")
    for condition in _unmet_conditions(arch, _FAMILIES[arch.family]):
        raise UserError(f"llama.cpp runs a model of type {arch.family} only {condition}. Use --format=hf.")


def _unmet_conditions(arch: Architecture, family: _Family) -> Iterator[str]:
    scaling, net, experts = arch.rope_scaling, arch.delta_net, arch.experts
    if not family.reads_head_dim and arch.heads * arch.head_dim != arch.hidden_size:
        yield "if its heads together are hidden_size wide"
    if arch.qkv_bias and not family.has_biases:
        yield "without attention_bias"
    if isinstance(scaling, Llama3Scaling) and not family.reads_rope_factors:
        yield "without Llama 3's RoPE scaling"
    if isinstance(scaling, YarnScaling):
        for name in ("beta_fast", "beta_slow", "truncate"):
            if getattr(scaling, name) != getattr(YarnScaling, name):
                yield f"with YaRN's {name} at its default, {getattr(YarnScaling, name)}"
        if scaling.original_max_position_embeddings % 1 or scaling.original_max_position_embeddings >= 2**31:
            yield "if YaRN's original_max_position_embeddings is a whole number below 2^31"
    if FAMILIES[arch.family].is_hybrid and _full_attention_interval(arch) is None:
        yield "if layer_types repeats some linear_attention layers and then one with full_attention"
    if net and net.key_dim != net.value_dim:
        yield "if linear_key_head_dim equals linear_value_head_dim"
    if FAMILIES[arch.family].has_experts and arch.expert_layers < arch.layers:
        yield "with experts in every layer: no mlp_only_layers, and a decoder_sparse_step of 1"
    if experts and not experts.renormalises:
        yield "with norm_topk_prob"
    if experts and experts.count > _MOST_EXPERTS:
        yield f"with num_experts up to {_MOST_EXPERTS}"


def _full_attention_interval(arch: Architecture) -> int | None:
    """None unless exactly every nth layer has attention."""
    if not {FULL, LINEAR} <= set(arch.layer_types):
        return None
    interval = arch.layer_types.index(FULL) + 1
    regular = tuple(LINEAR if (layer + 1) % interval else FULL for layer in range(arch.layers))
    return interval if arch.layer_types == regular else None


def architecture_name(arch: Architecture) -> str:
    return gguf.MODEL_ARCH_NAMES[_FAMILIES[arch.family].architecture]


def add_architecture(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    window = arch.window_within(arch.max_positions)
    if window:
        messages.warn(
            f"llama.cpp ignores this model's sliding window. The file gives its {window:,} tokens as the context "
            "length, within which the results are the same. For longer texts, use --format=hf."
        )
    writer.add_vocab_size(arch.vocab_size)
    writer.add_block_count(arch.layers)
    writer.add_context_length(window or arch.max_positions)
    writer.add_embedding_length(arch.hidden_size)
    writer.add_feed_forward_length(arch.intermediate_size)
    writer.add_head_count(arch.heads)
    writer.add_head_count_kv(arch.kv_heads)
    writer.add_key_length(arch.head_dim)
    writer.add_value_length(arch.head_dim)
    writer.add_layer_norm_rms_eps(arch.norm_eps)
    _add_rope(writer, arch)
    if arch.delta_net:
        _add_delta_net(writer, arch, arch.delta_net)
    if arch.experts:
        _add_experts(writer, arch.experts)


def _add_rope(writer: gguf.GGUFWriter, arch: Architecture) -> None:
    scaling = arch.rope_scaling
    writer.add_rope_dimension_count(arch.rotary_dim)
    writer.add_rope_freq_base(arch.rope_theta)
    if FAMILIES[arch.family].is_hybrid:
        # M-RoPE deals the frequencies out to three axes in turn. One that is left to the fourth would not rotate.
        writer.add_rope_dimension_sections([*(len(range(axis, arch.rotary_dim // 2, 3)) for axis in range(3)), 0])
    if isinstance(scaling, LinearScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(scaling.factor)
    if isinstance(scaling, YarnScaling):
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(scaling.factor)
        writer.add_rope_scaling_orig_ctx_len(int(scaling.original_max_position_embeddings))
        usual = dataclasses.replace(scaling, attention_factor=None, mscale=None).magnitude
        if scaling.magnitude != usual:  # llama.cpp multiplies the usual one by this
            writer.add_rope_scaling_attn_factors(scaling.magnitude / usual)


def _add_delta_net(writer: gguf.GGUFWriter, arch: Architecture, net: DeltaNetSizes) -> None:
    """llama.cpp keeps these sizes in the fields that it has for Mamba."""
    interval = _full_attention_interval(arch)
    assert interval is not None
    writer.add_full_attention_interval(interval)
    writer.add_ssm_conv_kernel(net.conv_width)
    writer.add_ssm_state_size(net.key_dim)
    writer.add_ssm_group_count(net.key_heads)
    writer.add_ssm_time_step_rank(net.value_heads)
    writer.add_ssm_inner_size(net.values)


def _add_experts(writer: gguf.GGUFWriter, experts: ExpertSizes) -> None:
    writer.add_expert_count(experts.count)
    writer.add_expert_used_count(experts.per_token)
    writer.add_expert_feed_forward_length(experts.intermediate_size)
    if experts.shared_size:
        writer.add_expert_shared_feed_forward_length(experts.shared_size)


def rope_factors(arch: Architecture) -> np.ndarray | None:
    """By how much the scaling slows each frequency, if llama.cpp has no formula for it."""
    if not isinstance(arch.rope_scaling, Llama3Scaling):
        return None
    frequencies = arch.rope_theta ** -(np.arange(0, arch.rotary_dim, 2) / arch.rotary_dim)
    return frequencies / arch.rope_scaling.apply(frequencies, arch.rope_theta)


class Tensor(NamedTuple):
    """One of llama.cpp's tensors."""

    name: str
    shape: tuple[int, ...]
    stays_in_f32: bool
    made_from: Callable[[np.ndarray], np.ndarray]
    """Gives its values from those of Hugging Face's tensor."""


def tensors_for(arch: Architecture, source: str, shape: tuple[int, ...]) -> list[Tensor]:
    """What becomes of the tensor that Hugging Face calls `source`."""
    if source.endswith("experts.gate_up_proj"):
        module, half = source.removesuffix("gate_up_proj"), (shape[0], shape[1] // 2, shape[2])
        return [
            Tensor(_own_name(arch, f"{module}gate_proj.weight"), half, False, lambda x: x[:, : half[1]]),
            Tensor(_own_name(arch, f"{module}up_proj.weight"), half, False, lambda x: x[:, half[1] :]),
        ]
    if source.endswith(("conv1d.weight", "shared_expert_gate.weight")):
        shape = shape[:-2] + shape[-1:]  # without the axis of size 1
    stays_in_f32 = len(shape) == 1 or source.endswith(_IN_F32)
    return [Tensor(_own_name(arch, source), shape, stays_in_f32, lambda x: _converted(arch, source, x.reshape(shape)))]


_names = functools.lru_cache(maxsize=1)(gguf.get_tensor_name_map)


def _own_name(arch: Architecture, source: str) -> str:
    known = next((source.removesuffix(old) + new for old, new in _RENAMED.items() if source.endswith(old)), source)
    name = _names(_FAMILIES[arch.family].architecture, arch.layers).get_name(known, try_suffixes=(".weight", ".bias"))
    if name is None:
        raise UserError(f"llama.cpp has no place for the tensor {source}. Use --format=hf.")
    return name


def _converted(arch: Architecture, source: str, tensor: np.ndarray) -> np.ndarray:
    if arch.delta_net and ".linear_attn." in source:
        return _converted_in_delta_net(arch.delta_net, source.partition(".linear_attn.")[2], tensor)
    if arch.norm_offset and source.endswith("norm.weight"):
        return tensor.astype(np.float32) + arch.norm_offset  # in 16 bits, the sum would lose most of the weight
    if _FAMILIES[arch.family].rotates_neighbours and (".q_proj." in source or ".k_proj." in source):
        return tensor.reshape(-1, 2, arch.head_dim // 2, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
    return tensor


def _converted_in_delta_net(net: DeltaNetSizes, name: str, tensor: np.ndarray) -> np.ndarray:
    """Reorders the value heads. Their key heads go 0 0 1 1 in transformers, and 0 1 0 1 in llama.cpp."""
    heads = np.arange(net.value_heads).reshape(net.key_heads, -1).T.ravel()
    values = np.arange(net.values).reshape(net.value_heads, -1)[heads].ravel()
    match name:
        case "in_proj_qkv.weight" | "conv1d.weight":
            return tensor[np.concatenate([np.arange(2 * net.keys), 2 * net.keys + values])]
        case "in_proj_z.weight":
            return tensor[values]
        case "out_proj.weight":
            return tensor[:, values]
        case "in_proj_a.weight" | "in_proj_b.weight" | "dt_bias":
            return tensor[heads]
        case "A_log":
            return -np.exp(tensor[heads].astype(np.float32))
    assert name == "norm.weight", name  # all heads share it, and it has no offset
    return tensor
