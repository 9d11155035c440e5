"""What a `config.json` says about a decoder."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jtrain.errors import UserError
from jtrain.nn.rope import Llama3Scaling


@dataclass(frozen=True)
class Family:
    class_name: str
    always_qkv_bias: bool = False
    qk_norm: bool = False
    default_head_dim: int | None = None


FAMILIES = {
    "qwen2": Family("Qwen2ForCausalLM", always_qkv_bias=True),
    "qwen3": Family("Qwen3ForCausalLM", qk_norm=True, default_head_dim=128),
    "llama": Family("LlamaForCausalLM"),
}


@dataclass(frozen=True)
class Architecture:
    family: str
    vocab_size: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    max_positions: int
    norm_eps: float
    rope_theta: float
    rope_scaling: Llama3Scaling | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied: bool
    init_std: float

    @property
    def layer_matrix_parameters(self) -> int:
        """In the projections of all layers."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_dim
        return self.layers * self.width * (attention + 3 * self.mlp_width)

    def training_flops(self, tokens: int, targets: int, attended_pairs: int, weights_train: bool) -> int:
        """Model FLOPs of a step. Padding, recompute, adapters and logits that are not needed do not count."""
        matmuls = tokens * self.layer_matrix_parameters + targets * self.vocab_size * self.width
        return (6 if weights_train else 4) * matmuls + 12 * attended_pairs * self.layers * self.heads * self.head_dim


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` after `model.architecture`."""
    changes = {name.replace("num_kv_heads", "num_key_value_heads"): value for name, value in overrides.items()}
    result = dict(config)
    if "rope_theta" in changes and isinstance(config.get("rope_parameters"), dict):
        result["rope_parameters"] = config["rope_parameters"] | {"rope_theta": changes["rope_theta"]}
    if "num_hidden_layers" in changes and not _uses_sliding_window(config):
        result.pop("layer_types", None)
    if (has_bias := changes.pop("use_bias", None)) is not None:
        if config.get("model_type") != "qwen2":
            changes["attention_bias"] = has_bias
        elif not has_bias:
            changes |= {"model_type": "llama", "attention_bias": False}
    return result | changes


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
    for field, supported in (("hidden_act", "silu"), ("attention_dropout", 0), ("partial_rotary_factor", 1)):
        if config.get(field) not in (None, supported):
            raise UserError(f"{field}={config[field]!r} is not supported, only {supported!r}. Use another model.")
    if _uses_sliding_window(config):
        raise UserError("sliding-window attention is not supported. Use a config with use_sliding_window false.")

    width, heads = _positive(config, "hidden_size"), _positive(config, "num_attention_heads")
    kv_heads = _positive(config, "num_key_value_heads", heads)
    if heads % kv_heads:
        raise UserError(f"num_attention_heads ({heads}) must be a multiple of num_kv_heads ({kv_heads}).")
    if not (config.get("head_dim") or family.default_head_dim) and width % heads:
        raise UserError(f"hidden_size ({width}) must be a multiple of num_attention_heads ({heads}), or set head_dim.")
    head_dim = _positive(config, "head_dim", family.default_head_dim or width // heads)
    if head_dim % 2:
        raise UserError(f"a head is {head_dim} wide, and rotary embeddings need an even head_dim.")
    attention_bias = bool(config.get("attention_bias")) and not family.always_qkv_bias
    rope_theta, rope_scaling = _parse_rope(config)
    return Architecture(
        family=name,
        vocab_size=_positive(config, "vocab_size"),
        width=width,
        mlp_width=_positive(config, "intermediate_size"),
        layers=_positive(config, "num_hidden_layers"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=_positive(config, "max_position_embeddings", 2048 if name == "llama" else 32768),
        norm_eps=_positive(config, "rms_norm_eps", 1e-6, whole=False),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=family.always_qkv_bias or attention_bias,
        output_bias=attention_bias,
        mlp_bias=name == "llama" and bool(config.get("mlp_bias")),
        qk_norm=family.qk_norm,
        tied=bool(config.get("tie_word_embeddings")),
        init_std=_positive(config, "initializer_range", 0.02, whole=False),
    )


def _positive(config: Mapping[str, Any], name: str, default: float | None = None, whole: bool = True) -> Any:
    value = default if config.get(name) is None else config[name]
    if value is None:
        raise UserError(f"{name} is missing. Add it to the config.json, or to model.architecture.")
    if type(value) not in ((int,) if whole else (int, float)) or not value > 0:
        raise UserError(f"{name} must be a positive {'whole ' if whole else ''}number, not {value!r}.")
    return value


def _uses_sliding_window(config: Mapping[str, Any]) -> bool:
    if config.get("layer_types"):
        return any(kind != "full_attention" for kind in config["layer_types"])
    return bool(config.get("use_sliding_window"))


def _parse_rope(config: Mapping[str, Any]) -> tuple[float, Llama3Scaling | None]:
    """transformers 4 writes `rope_theta` and `rope_scaling`; version 5 writes both into `rope_parameters`."""
    rope = {"rope_theta": config.get("rope_theta")}
    for name in ("rope_parameters", "rope_scaling"):
        if not isinstance(config.get(name) or {}, dict):
            raise UserError(f"{name} must be a JSON object.")
        rope |= config.get(name) or {}
    theta = float(_positive(rope, "rope_theta", whole=False))
    kinds = {rope.get("rope_type"), rope.get("type")} - {None, "default"}
    if kinds - {"llama3"} or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"the RoPE scaling {rope} is not supported, only llama3. Point model.config at a config without it."
        )
    if not kinds:
        return theta, None
    return theta, Llama3Scaling(*(_positive(rope, f.name, whole=False) for f in dataclasses.fields(Llama3Scaling)))
