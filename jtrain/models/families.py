"""The supported model types, and which fields of a `config.json` each may have.

A field that is not listed here might change what the model computes, and is refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from jtrain.errors import UserError

_READ = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim max_position_embeddings rms_norm_eps initializer_range tie_word_embeddings attention_bias mlp_bias
    rope_theta rope_scaling rope_parameters layer_types use_sliding_window sliding_window max_window_layers
    hidden_act attention_dropout partial_rotary_factor quantization_config dtype torch_dtype
"""
_OF_DELTA_NETS = """
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
    full_attention_interval mamba_ssm_dtype mtp_num_hidden_layers mtp_use_dedicated_embeddings
"""
_OF_EXPERTS = """
    num_experts num_local_experts num_experts_per_tok moe_intermediate_size shared_expert_intermediate_size
    norm_topk_prob decoder_sparse_step mlp_only_layers router_aux_loss_coef output_router_logits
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

_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}

_OF_BOTH = ("tie_word_embeddings", "quantization_config", "dtype", "torch_dtype")
"""A multimodal config may give these beside its `text_config`."""


@dataclass(frozen=True)
class Family:
    """How transformers reads the `config.json` of one `model_type`."""

    class_name: str
    default_sizes: dict[str, int]
    """What transformers takes for those that a `config.json` leaves out."""
    default_max_positions: int
    default_kv_heads: int | None = None
    """None for as many as there are heads."""
    default_head_dim: int | None = None
    biases: Literal["qkv", "by config", "none"] = "by config"
    """Of the attention's projections."""
    reads_mlp_bias: bool = False
    qk_norm: bool = False
    windows: Literal["by layer", "all layers", "none"] = "none"
    has_window_switch: bool = False
    """`sliding_window` counts only under `use_sliding_window`."""
    is_hybrid: bool = False
    """Qwen3.5's design: gated delta nets, gated attention, partial RoPE, and norms that scale by 1 + weight."""
    has_experts: bool = False
    has_shared_expert: bool = False
    """It also has experts in every layer, and always renormalises their weights."""
    multimodal_type: str | None = None
    """The `model_type` of the config that wraps this one as its `text_config`."""

    @property
    def only_values(self) -> dict[str, Any]:
        """Fields that change the model, and the one value of each that is supported."""
        own = (
            {"attn_output_gate": True, "output_gate_type": "swish"} if self.is_hybrid else {"partial_rotary_factor": 1}
        )
        return _ONLY_VALUE | own

    def unsupported_fields(self, config: Mapping[str, Any]) -> list[str]:
        """Those that are set, and are neither understood nor known to be harmless."""
        own = (_OF_DELTA_NETS.split() if self.is_hybrid else []) + (_OF_EXPERTS.split() if self.has_experts else [])

        def is_supported(name: str, value: Any) -> bool:
            if name in self.only_values:
                return value == self.only_values[name]
            is_harmless = name.startswith(("_", "unsloth")) or name.endswith(("_token_id", "_version"))
            return name in _KNOWN or name in own or is_harmless

        return [name for name, value in config.items() if value not in (None, {}, []) and not is_supported(name, value)]

    def require_supported_fields(self, config: Mapping[str, Any]) -> None:
        fields, only = self.unsupported_fields(config), self.only_values
        for name in fields:
            if name in only:
                raise UserError(f"{name}={config[name]!r} is not supported, only {only[name]!r}. Use another model.")
        if fields:
            raise UserError(
                f"jtrain does not know {', '.join(fields)}, which may change what the model computes. Use another "
                "model. Only if you know that it changes nothing, point model.config at a copy of this file without it."
            )


_SIZES = {"hidden_size": 4096, "num_hidden_layers": 32, "num_attention_heads": 32}
_QWEN = Family(
    "",
    _SIZES | {"vocab_size": 151936, "intermediate_size": 22016},
    default_max_positions=32768,
    default_kv_heads=32,
    windows="by layer",
    has_window_switch=True,
)
_MISTRAL = Family(
    "MistralForCausalLM",
    _SIZES | {"vocab_size": 32000, "intermediate_size": 14336},
    default_max_positions=131072,
    default_kv_heads=8,
    biases="none",
    windows="by layer",
)
_QWEN3_5 = Family(
    "Qwen3_5ForCausalLM",
    _SIZES | {"num_attention_heads": 16, "vocab_size": 248320, "intermediate_size": 12288},
    default_max_positions=32768,
    default_kv_heads=4,
    default_head_dim=256,
    qk_norm=True,
    is_hybrid=True,
    multimodal_type="qwen3_5",
)
FAMILIES = {
    "qwen2": replace(_QWEN, class_name="Qwen2ForCausalLM", biases="qkv"),
    "qwen3": replace(_QWEN, class_name="Qwen3ForCausalLM", qk_norm=True, default_head_dim=128),
    "qwen3_moe": replace(
        _QWEN,
        class_name="Qwen3MoeForCausalLM",
        default_sizes=_QWEN.default_sizes | {"hidden_size": 2048, "num_hidden_layers": 24, "intermediate_size": 6144},
        default_kv_heads=4,
        qk_norm=True,
        windows="all layers",
        has_experts=True,
    ),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": replace(
        _QWEN3_5,
        class_name="Qwen3_5MoeForCausalLM",
        default_sizes={"hidden_size": 2048, "num_hidden_layers": 40, "num_attention_heads": 16, "vocab_size": 248320},
        default_kv_heads=2,
        has_experts=True,
        has_shared_expert=True,
        multimodal_type="qwen3_5_moe",
    ),
    "llama": Family(
        "LlamaForCausalLM",
        _SIZES | {"vocab_size": 32000, "intermediate_size": 11008},
        default_max_positions=2048,
        reads_mlp_bias=True,
    ),
    "mistral": _MISTRAL,
    "ministral": replace(_MISTRAL, class_name="MinistralForCausalLM"),
}
_TEXT_TYPES = {family.multimodal_type: name for name, family in FAMILIES.items() if family.multimodal_type}


def family_of(config: Mapping[str, Any]) -> Family:
    name = str(config.get("model_type"))
    if name not in FAMILIES:
        known = ", ".join(family.multimodal_type or name for name, family in FAMILIES.items())
        raise UserError(f"model_type {name} is not supported. Use a model of type {known}.")
    return FAMILIES[name]


def with_default_sizes(config: Mapping[str, Any]) -> dict[str, Any]:
    family = FAMILIES.get(str(config.get("model_type")))
    return {**family.default_sizes, **config} if family else dict(config)


def unwrapped(config: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The language model's config, and what a multimodal one has around it."""
    text_type, text = _TEXT_TYPES.get(str(config.get("model_type"))), config.get("text_config")
    if text_type is None or not isinstance(text, dict):
        return dict(config) | ({"model_type": text_type} if text_type else {}), None
    of_both = {name: config[name] for name in _OF_BOTH if config.get(name) is not None}
    wrapper = {name: value for name, value in config.items() if name not in ("text_config", *_OF_BOTH)}
    return text | of_both | {"model_type": text_type}, wrapper


def wrapped(text: Mapping[str, Any], wrapper: Mapping[str, Any] | None) -> dict[str, Any]:
    """The inverse of `unwrapped`."""
    if wrapper is None:
        return dict(text)
    inner = {name: value for name, value in text.items() if name not in ("architectures", "quantization_config")}
    return {**wrapper, **{name: text[name] for name in _OF_BOTH if name in text}, "text_config": inner}


_MOST_SIZE = 1 << 24
_OTHER_LIMITS = {"num_hidden_layers": 4096, "max_position_embeddings": 2**31 - 1, "sliding_window": 2**31 - 1}


def positive(config: Mapping[str, Any], name: str, default: float | None = None, whole: bool = True) -> Any:
    """A field that must be a positive number."""
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise UserError(f"{name} is missing. Add it to the config.json, or to model.architecture.")
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < float("inf"):
        raise UserError(f"{name} must be a positive {'whole ' if whole else ''}number, not {value!r}.")
    most = _OTHER_LIMITS.get(name, _MOST_SIZE)
    if whole and value > most:
        raise UserError(f"{name} is {value:,}, above the limit of {most:,}. Correct it.")
    return value
