"""Reading a decoder's `config.json` into an `Architecture`.

A field that is not listed here might change what the model computes, and is refused.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from jtrain.errors import UserError
from jtrain.models.layers import Llama3Scaling
from jtrain.stored import StoredAs, stored_names, to_stored

_READ = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim max_position_embeddings rms_norm_eps initializer_range tie_word_embeddings attention_bias mlp_bias
    rope_theta rope_scaling rope_parameters layer_types use_sliding_window sliding_window max_window_layers
    hidden_act attention_dropout partial_rotary_factor quantization_config dtype torch_dtype
"""
_BOOKKEEPING = """
    architectures name_or_path model_name tokenizer_class prefix finetuning_task task_specific_params problem_type
    id2label label2id num_labels transformers.js_config transformers_weights is_llama_config max_sequence_length
    seq_length model_max_length tokenizer_padding_side tokenizer_model_max_length
"""
_HOW_IT_RUNS = """
    use_cache return_dict output_attentions output_hidden_states torchscript use_bfloat16 tf_legacy_loss pretraining_tp
    chunk_size_feed_forward gradient_checkpointing attn_implementation use_flash_attn use_flash_attention_2 is_decoder
    tie_encoder_decoder
"""
_GENERATION = """
    max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
"""
# In official releases of Qwen2.5 and SmolLM2, and not read by transformers.
_LEFT_OVER = "use_mrope dual_chunk_attention_config rope_interleaved"
_KNOWN = frozenset(f"{_READ} {_BOOKKEEPING} {_HOW_IT_RUNS} {_GENERATION} {_LEFT_OVER}".split())

ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}
"""Fields that transformers follows, and the one value of each that is supported."""


def unsupported_fields(config: Mapping[str, Any]) -> list[str]:
    """Those that are set, and are neither understood nor known to be harmless."""

    def is_supported(name: str, value: Any) -> bool:
        if name in ONLY_VALUE:
            return value == ONLY_VALUE[name]
        return name in _KNOWN or name.startswith(("_", "unsloth")) or name.endswith(("_token_id", "_version"))

    return [name for name, value in config.items() if value not in (None, {}, []) and not is_supported(name, value)]


@dataclass(frozen=True)
class Family:
    """How transformers reads the `config.json` of one `model_type`."""

    class_name: str
    default_sizes: Mapping[str, int]
    """What transformers takes for those that a `config.json` leaves out."""
    default_max_positions: int
    default_kv_heads: int | None = None
    """None for as many as there are heads."""
    default_head_dim: int | None = None
    always_qkv_bias: bool = False
    qk_norm: bool = False
    reads_mlp_bias: bool = False
    has_layer_types: bool = False
    """Its config says which layers have a sliding window. Without that, transformers' KV cache follows any."""


_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN_SIZES = _SIZES | {"vocab_size": 151936, "intermediate_size": 22016}
_LLAMA_SIZES = _SIZES | {"vocab_size": 32000, "intermediate_size": 11008}
_qwen = functools.partial(
    Family, default_sizes=_QWEN_SIZES, default_max_positions=32768, default_kv_heads=32, has_layer_types=True
)
FAMILIES = {
    "qwen2": _qwen("Qwen2ForCausalLM", always_qkv_bias=True),
    "qwen3": _qwen("Qwen3ForCausalLM", qk_norm=True, default_head_dim=128),
    "llama": Family("LlamaForCausalLM", _LLAMA_SIZES, default_max_positions=2048, reads_mlp_bias=True),
}
_MOST_SIZE = 1 << 24
_OTHER_LIMITS = {"num_hidden_layers": 4096, "max_position_embeddings": 2**31 - 1}
_SCALING_FIELDS = list(stored_names(Llama3Scaling).values())
_ROPE_FIELDS = ("rope_type", "type", "rope_theta", "partial_rotary_factor", *_SCALING_FIELDS)


@dataclass(frozen=True)
class Architecture:
    """All that sets one decoder apart from another. A new field needs a default that means today's behaviour."""

    family: Annotated[str, StoredAs("family")]
    vocab_size: Annotated[int, StoredAs("vocab_size")]
    hidden_size: Annotated[int, StoredAs("width")]
    intermediate_size: Annotated[int, StoredAs("mlp_width")]
    layers: Annotated[int, StoredAs("layers")]
    heads: Annotated[int, StoredAs("heads")]
    kv_heads: Annotated[int, StoredAs("kv_heads")]
    head_dim: Annotated[int, StoredAs("head_dim")]
    max_positions: Annotated[int, StoredAs("max_positions")]
    norm_eps: Annotated[float, StoredAs("norm_eps")]
    rope_theta: Annotated[float, StoredAs("rope_theta")]
    rope_scaling: Annotated[Llama3Scaling | None, StoredAs("rope_scaling")]
    qkv_bias: Annotated[bool, StoredAs("qkv_bias")]
    output_bias: Annotated[bool, StoredAs("output_bias")]
    mlp_bias: Annotated[bool, StoredAs("mlp_bias")]
    qk_norm: Annotated[bool, StoredAs("qk_norm")]
    tied: Annotated[bool, StoredAs("tied")]
    init_std: Annotated[float, StoredAs("init_std")]

    def identity(self) -> dict[str, Any]:
        """What a resume compares. Fields at their defaults are left out, so that runs from before them still match."""
        stored, names = to_stored(self), stored_names(type(self))
        for field in dataclasses.fields(self):
            if getattr(self, field.name) == field.default:
                del stored[names[field.name]]
        return stored

    @property
    def layer_matrix_parameters(self) -> int:
        """In the projections of all layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.hidden_size * (attention + 3 * self.intermediate_size)

    def training_flops(self, tokens: int, targets: int, attended_pairs: int, weights_train: bool) -> int:
        """Model FLOPs of a step. Padding, recomputation, adapters and logits that are not needed do not count."""
        matmuls = tokens * self.layer_matrix_parameters + targets * self.vocab_size * self.hidden_size
        return (6 if weights_train else 4) * matmuls + 12 * attended_pairs * self.layers * self.heads * self.head_dim


def with_default_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.default_sizes, **config} if family else dict(config)


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` after `model.architecture`."""
    changes = {name.replace("num_kv_heads", "num_key_value_heads"): value for name, value in overrides.items()}
    result = dict(config)
    for name in ("rope_parameters", "rope_scaling"):
        if "rope_theta" in changes and isinstance(config.get(name), dict) and "rope_theta" in config[name]:
            result[name] = config[name] | {"rope_theta": changes["rope_theta"]}
    if "num_hidden_layers" in changes and not _uses_sliding_window(config):
        result.pop("layer_types", None)
    has_bias = changes.pop("use_bias", None)
    if has_bias is not None:
        if config.get("model_type") != "qwen2":
            changes["attention_bias"] = has_bias
        elif not has_bias:
            changes |= {"model_type": "llama", "attention_bias": False}
            if not _uses_sliding_window(config):
                result.pop("sliding_window", None)  # a Llama has no switch for it
    return result | changes


def as_format_1_trained(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that jtrain stored in format 1, without what training ignored, and with the defaults that it took."""
    ignored = set(unsupported_fields(config)) - {"hidden_act", "attention_dropout", "partial_rotary_factor"}
    result = {name: value for name, value in config.items() if name not in ignored}
    result.setdefault("num_key_value_heads", None)
    if config.get("model_type") == "llama":
        result.pop("sliding_window", None)
    if all(isinstance(config.get(name) or {}, dict) for name in ("rope_parameters", "rope_scaling")):
        rope = (result.pop("rope_parameters", None) or {}) | (config.get("rope_scaling") or {})
        result["rope_scaling"] = {name: value for name, value in rope.items() if name in _ROPE_FIELDS}
    return result


def rope_fields(arch: Architecture) -> dict[str, Any]:
    """transformers 4 reads the first two, and takes 10,000 and no scaling without a word. Version 5 reads either."""
    theta = {"rope_theta": arch.rope_theta}
    if arch.rope_scaling is None:
        return theta | {"rope_scaling": None, "rope_parameters": {"rope_type": "default", **theta}}
    scaling = {"rope_type": "llama3", **to_stored(arch.rope_scaling)}
    return theta | {"rope_scaling": scaling, "rope_parameters": scaling | theta}


def parse_architecture(config: Mapping[str, Any], source: str) -> Architecture:
    """Refuses whatever would make transformers compute something that we do not."""
    try:
        return _parse(config)
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def _parse(config: Mapping[str, Any]) -> Architecture:
    name = str(config.get("model_type"))
    if name not in FAMILIES:
        raise UserError(f"model_type {name} is not supported. Use a model of type {', '.join(FAMILIES)}.")
    family = FAMILIES[name]
    _require_supported_fields(config)

    hidden, heads = _positive(config, "hidden_size"), _positive(config, "num_attention_heads")
    # transformers cannot run a model whose heads are no multiple of its family's default.
    default_kv_heads = family.default_kv_heads or heads
    takes_default = "num_key_value_heads" not in config and heads % default_kv_heads == 0
    kv_heads = _positive(config, "num_key_value_heads", default_kv_heads if takes_default else heads)
    if heads % kv_heads:
        raise UserError(f"num_attention_heads ({heads}) must be a multiple of num_kv_heads ({kv_heads}).")
    if not (config.get("head_dim") or family.default_head_dim) and hidden % heads:
        raise UserError(f"hidden_size ({hidden}) must be a multiple of num_attention_heads ({heads}), or set head_dim.")
    head_dim = _positive(config, "head_dim", family.default_head_dim or hidden // heads)
    if head_dim % 2:
        raise UserError(f"a head is {head_dim} wide, and rotary embeddings need an even head_dim.")
    attention_bias = bool(config.get("attention_bias")) and not family.always_qkv_bias
    max_positions = _positive(config, "max_position_embeddings", family.default_max_positions)
    rope_theta, rope_scaling = _parse_rope(config, max_positions)
    has_short_window = _is_below(config.get("sliding_window"), max_positions)
    if _uses_sliding_window(config) or (has_short_window and not family.has_layer_types):
        raise UserError("sliding-window attention is not supported. Use a model with full attention.")
    return Architecture(
        family=name,
        vocab_size=_positive(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=_positive(config, "intermediate_size"),
        layers=_positive(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        norm_eps=_positive(config, "rms_norm_eps", 1e-6, whole=False),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=family.always_qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family.reads_mlp_bias and bool(config.get("mlp_bias")),
        qk_norm=family.qk_norm,
        tied=bool(config.get("tie_word_embeddings")),
        init_std=_positive(config, "initializer_range", 0.02, whole=False),
    )


def _require_supported_fields(config: Mapping[str, Any]) -> None:
    fields = unsupported_fields(config)
    for name in fields:
        if name in ONLY_VALUE:
            raise UserError(f"{name}={config[name]!r} is not supported, only {ONLY_VALUE[name]!r}. Use another model.")
    if fields:
        raise UserError(
            f"jtrain does not know {', '.join(fields)}, which may change what the model computes. Use another model. "
            "Only if you know that it changes nothing, point model.config at a copy of this file without it."
        )


def _is_below(value: Any, limit: Any) -> bool:
    return isinstance(value, int) and isinstance(limit, int) and value < limit


def _positive(config: Mapping[str, Any], name: str, default: float | None = None, whole: bool = True) -> Any:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise UserError(f"{name} is missing. Add it to the config.json, or to model.architecture.")
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
        raise UserError(f"{name} must be a positive {'whole ' if whole else ''}number, not {value!r}.")
    most = _OTHER_LIMITS.get(name, _MOST_SIZE)
    if whole and value > most:
        raise UserError(f"{name} is {value:,}, above the limit of {most:,}. Correct it.")
    return value


def _uses_sliding_window(config: Mapping[str, Any]) -> bool:
    if config.get("layer_types"):
        return any(kind != "full_attention" for kind in config["layer_types"])
    if not config.get("use_sliding_window") or config.get("sliding_window", 4096) is None:
        return False
    return _is_below(config.get("max_window_layers") or 0, config.get("num_hidden_layers"))  # the later layers slide


def _parse_rope(config: Mapping[str, Any], max_positions: int) -> tuple[float, Llama3Scaling | None]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 writes both into `rope_parameters`."""
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(name) or {}, dict):
            raise UserError(f"{name} must be a JSON object.")
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    kinds = {str(given[name]) for name in ("rope_type", "type") if given.get(name)} - {"default"}
    if kinds - {"llama3"} or given.keys() - set(_ROPE_FIELDS) or given.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"the RoPE settings {given} are not supported. Use a model with plain RoPE or with Llama 3's scaling."
        )
    rope = {"rope_theta": config.get("rope_theta", 10_000), "original_max_position_embeddings": max_positions} | given
    theta = float(_positive(rope, "rope_theta", whole=False))
    if not kinds:
        return theta, None
    return theta, Llama3Scaling(*(_positive(rope, name, whole=False) for name in _SCALING_FIELDS))
