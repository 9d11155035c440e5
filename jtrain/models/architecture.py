"""An `Architecture`: all that sets one decoder apart from another, and how a `config.json` is read into one."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from jtrain.errors import UserError
from jtrain.models.families import FAMILIES, Family, family_of, positive, unwrapped
from jtrain.models.rope import ROPE_FIELDS, Scaling, YarnScaling, parse_rope
from jtrain.stored import StoredAs, stored_names, to_stored

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"


@dataclass(frozen=True)
class DeltaNetSizes:
    key_heads: Annotated[int, StoredAs("key_heads")]
    value_heads: Annotated[int, StoredAs("value_heads")]
    key_dim: Annotated[int, StoredAs("key_dim")]
    value_dim: Annotated[int, StoredAs("value_dim")]
    conv_width: Annotated[int, StoredAs("conv_width")]

    @property
    def keys(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def values(self) -> int:
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """Of the convolution: q, k and v."""
        return 2 * self.keys + self.values


@dataclass(frozen=True)
class ExpertSizes:
    count: Annotated[int, StoredAs("count")]
    per_token: Annotated[int, StoredAs("per_token")]
    intermediate_size: Annotated[int, StoredAs("intermediate_size")]
    shared_size: Annotated[int, StoredAs("shared_size")]
    """The inner size of the expert that every token takes, or 0."""
    renormalises: Annotated[bool, StoredAs("renormalises")]
    dense_layers: Annotated[tuple[int, ...], StoredAs("dense_layers")]
    """Those with a plain MLP instead."""
    balance_weight: Annotated[float, StoredAs("balance_weight")]
    asks_for_balance: Annotated[bool, StoredAs("asks_for_balance")]
    """Whether transformers adds the balance loss."""

    @property
    def active_size(self) -> int:
        """The inner sizes of all the experts that one token takes."""
        return self.per_token * self.intermediate_size + self.shared_size


class LayerKind(NamedTuple):
    """What decides a layer's weights."""

    is_recurrent: bool
    has_experts: bool


@dataclass(frozen=True)
class Architecture:
    """All that sets one decoder apart from another. A new field needs a default that means today's behaviour."""

    family: Annotated[str, StoredAs("family")]
    vocab_size: Annotated[int, StoredAs("vocab_size")]
    hidden_size: Annotated[int, StoredAs("width")]
    intermediate_size: Annotated[int, StoredAs("mlp_width")]
    """Of the plain MLPs, or 0 if there is none."""
    layers: Annotated[int, StoredAs("layers")]
    heads: Annotated[int, StoredAs("heads")]
    kv_heads: Annotated[int, StoredAs("kv_heads")]
    head_dim: Annotated[int, StoredAs("head_dim")]
    max_positions: Annotated[int, StoredAs("max_positions")]
    norm_eps: Annotated[float, StoredAs("norm_eps")]
    rope_theta: Annotated[float, StoredAs("rope_theta")]
    rope_scaling: Annotated[Scaling | None, StoredAs("rope_scaling")]
    qkv_bias: Annotated[bool, StoredAs("qkv_bias")]
    output_bias: Annotated[bool, StoredAs("output_bias")]
    mlp_bias: Annotated[bool, StoredAs("mlp_bias")]
    qk_norm: Annotated[bool, StoredAs("qk_norm")]
    tied: Annotated[bool, StoredAs("tied")]
    init_std: Annotated[float, StoredAs("init_std")]
    layer_types: Annotated[tuple[str, ...], StoredAs("layer_types")] = ()
    """Empty if all layers have full attention."""
    window: Annotated[int | None, StoredAs("window")] = None
    unrotated: Annotated[int, StoredAs("unrotated")] = 0
    """The last dimensions of a head, which RoPE leaves alone."""
    gates_attention: Annotated[bool, StoredAs("gates_attention")] = False
    norm_offset: Annotated[int, StoredAs("norm_offset")] = 0
    """A norm scales by this plus its weight."""
    delta_net: Annotated[DeltaNetSizes | None, StoredAs("delta_net")] = None
    experts: Annotated[ExpertSizes | None, StoredAs("experts")] = None

    def identity(self) -> dict[str, Any]:
        """What a resume compares. Fields at their defaults are left out, so that runs from before them still match."""
        stored, names = to_stored(self), stored_names(type(self))
        for field in dataclasses.fields(self):
            if getattr(self, field.name) == field.default:
                del stored[names[field.name]]
        return stored

    @property
    def rotary_dim(self) -> int:
        return self.head_dim - self.unrotated

    @property
    def may_be_multimodal(self) -> bool:
        """Whether its family is released inside a model with a vision tower."""
        return FAMILIES[self.family].multimodal_type is not None

    @property
    def all_layer_types(self) -> tuple[str, ...]:
        return self.layer_types or (FULL,) * self.layers

    @property
    def kinds(self) -> tuple[LayerKind, ...]:
        dense = set(self.experts.dense_layers if self.experts else range(self.layers))
        return tuple(LayerKind(name == LINEAR, layer not in dense) for layer, name in enumerate(self.all_layer_types))

    @property
    def pattern(self) -> tuple[LayerKind, ...]:
        """The fewest layers that, repeated, give all."""
        kinds = self.kinds
        return next(kinds[:n] for n in range(1, self.layers + 1) if kinds[:n] * (self.layers // n) == kinds)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """For each layer that has attention."""
        return tuple(self.window if name == SLIDING else None for name in self.all_layer_types if name != LINEAR)

    def window_within(self, length: int) -> int | None:
        """The sliding window, if it hides anything in a sequence of this length."""
        return self.window if self.window and self.window < length else None

    @property
    def recurrent_layers(self) -> int:
        return self.layer_types.count(LINEAR)

    @property
    def expert_layers(self) -> int:
        return self.layers - len(self.experts.dense_layers) if self.experts else 0

    @property
    def layer_matrix_parameters(self) -> int:
        """Those that a token is multiplied by, in all layers: of the experts, only the active ones."""
        net, experts = self.delta_net, self.experts
        attention = ((3 if self.gates_attention else 2) * self.heads + 2 * self.kv_heads) * self.head_dim
        rows = len(self.windows) * attention + (self.layers - self.expert_layers) * 3 * self.intermediate_size
        if net:
            rows += self.recurrent_layers * (net.channels + 2 * net.values + 2 * net.value_heads)
        if experts:
            rows += self.expert_layers * (3 * experts.active_size + experts.count + bool(experts.shared_size))
        return rows * self.hidden_size

    def training_flops(self, tokens: int, targets: int, pairs: Callable[[int | None], int], weights_train: bool) -> int:
        """Model FLOPs of a step. `pairs` counts the queries and keys that meet under a window.

        Padding, recomputation, adapters and logits that are not needed do not count.
        """
        matmuls = tokens * self.layer_matrix_parameters + targets * self.vocab_size * self.hidden_size
        attended = sum(self.windows.count(window) * pairs(window) for window in set(self.windows))
        # The delta rule reads its state twice and writes it once.
        state = self.recurrent_layers * self.delta_net.values * self.delta_net.key_dim if self.delta_net else 0
        return (6 if weights_train else 4) * matmuls + 12 * attended * self.heads * self.head_dim + 18 * tokens * state


def with_overrides(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A `config.json` after `model.architecture`."""
    changes = {name.replace("num_kv_heads", "num_key_value_heads"): value for name, value in overrides.items()}
    result, types = dict(config), config.get("layer_types")
    for name in ("rope_parameters", "rope_scaling"):
        if "rope_theta" in changes and isinstance(config.get(name), dict) and "rope_theta" in config[name]:
            result[name] = config[name] | {"rope_theta": changes["rope_theta"]}
    has_other_types = isinstance(types, list) and any(name != FULL for name in types)
    if "num_hidden_layers" in changes:
        result.pop("layer_types", None)
        if has_other_types:
            layers = positive(changes, "num_hidden_layers")
            result["layer_types"] = list(itertools.islice(itertools.cycle(config["layer_types"]), layers))
    has_bias = changes.pop("use_bias", None)
    if has_bias is not None:
        family = FAMILIES.get(str(config.get("model_type")))
        if has_bias and family and family.biases == "none":
            raise UserError(f"A {config['model_type']} has no biases. Unset model.architecture.use_bias.")
        if not family or family.biases != "qkv":
            changes["attention_bias"] = has_bias
        elif not has_bias:
            if SLIDING not in _layer_types(family, result | changes)[0]:
                result.pop("sliding_window", None)  # a Llama has no switch for it
            changes |= {"model_type": "llama", "attention_bias": False}
    return result | changes


def as_format_1_trained(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config that jtrain stored in format 1, without what training ignored, and with the defaults that it took."""
    unsupported = FAMILIES["llama"].unsupported_fields(config)  # all families of that format had the same fields
    ignored = set(unsupported) - {"hidden_act", "attention_dropout", "partial_rotary_factor"}
    result = {name: value for name, value in config.items() if name not in ignored}
    result.setdefault("num_key_value_heads", None)
    if config.get("model_type") == "llama":
        result.pop("sliding_window", None)
    if all(isinstance(config.get(name) or {}, dict) for name in ("rope_parameters", "rope_scaling")):
        rope = (result.pop("rope_parameters", None) or {}) | (config.get("rope_scaling") or {})
        result["rope_scaling"] = {name: value for name, value in rope.items() if name in ROPE_FIELDS}
    return result


def parse_architecture(config: Mapping[str, Any], source: str) -> Architecture:
    """Refuses whatever would make transformers compute something that we do not."""
    try:
        return _parse(unwrapped(config)[0])
    except UserError as error:
        raise UserError(f"{source}: {error}") from None


def _parse(config: Mapping[str, Any]) -> Architecture:
    family = family_of(config)
    family.require_supported_fields(config)

    hidden, heads = positive(config, "hidden_size"), positive(config, "num_attention_heads")
    # transformers cannot run a model whose heads are no multiple of its family's default.
    default_kv_heads = family.default_kv_heads or heads
    takes_default = "num_key_value_heads" not in config and heads % default_kv_heads == 0
    kv_heads = positive(config, "num_key_value_heads", default_kv_heads if takes_default else heads)
    if heads % kv_heads:
        raise UserError(f"num_attention_heads ({heads}) must be a multiple of num_kv_heads ({kv_heads}).")
    if not (config.get("head_dim") or family.default_head_dim) and hidden % heads:
        raise UserError(f"hidden_size ({hidden}) must be a multiple of num_attention_heads ({heads}), or set head_dim.")
    head_dim = positive(config, "head_dim", family.default_head_dim or hidden // heads)
    if head_dim % 2:
        raise UserError(f"a head is {head_dim} wide, and rotary embeddings need an even head_dim.")
    attention_bias = bool(config.get("attention_bias")) and family.biases == "by config"
    max_positions = positive(config, "max_position_embeddings", family.default_max_positions)
    rope_theta, rope_scaling, rotated_share = parse_rope(config, max_positions, may_be_partial=family.is_hybrid)
    rotary_dim = int(head_dim * min(rotated_share, 2))
    if rotary_dim % 2 or not 0 < rotary_dim <= head_dim:
        raise UserError(
            f"partial_rotary_factor ({rotated_share}) must give an even number of a head's {head_dim} dimensions."
        )
    if isinstance(rope_scaling, YarnScaling):  # Qwen's instructions for YaRN leave max_position_embeddings as it was
        extended = min(rope_scaling.factor * rope_scaling.original_max_position_embeddings, 2**31 - 1)
        max_positions = max(max_positions, int(extended))
    layers = positive(config, "num_hidden_layers")
    layer_types, window = _layer_types(family, config)
    experts = _parse_experts(family, config, layers) if family.has_experts else None
    return Architecture(
        family=config["model_type"],
        vocab_size=positive(config, "vocab_size"),
        hidden_size=hidden,
        intermediate_size=positive(config, "intermediate_size") if not experts or experts.dense_layers else 0,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        max_positions=max_positions,
        norm_eps=positive(config, "rms_norm_eps", 1e-6, whole=False),
        rope_theta=rope_theta,
        rope_scaling=rope_scaling,
        qkv_bias=family.biases == "qkv" or attention_bias,
        output_bias=attention_bias,
        mlp_bias=family.reads_mlp_bias and bool(config.get("mlp_bias")),
        qk_norm=family.qk_norm,
        tied=bool(config.get("tie_word_embeddings")),
        init_std=positive(config, "initializer_range", 0.02, whole=False),
        layer_types=layer_types,
        window=window,
        unrotated=head_dim - rotary_dim,
        gates_attention=family.is_hybrid,
        norm_offset=int(family.is_hybrid),
        delta_net=_parse_delta_net(config) if LINEAR in layer_types else None,
        experts=experts,
    )


def _window(family: Family, config: Mapping[str, Any]) -> int | None:
    """That of the layers that slide, if any may."""
    given = config.get("sliding_window")
    if family.windows != "none":
        is_on = config.get("use_sliding_window") or not family.has_window_switch
        return positive(config, "sliding_window", 4096) if is_on and (given or "sliding_window" not in config) else None
    if isinstance(given, int) and given < positive(config, "max_position_embeddings", family.default_max_positions):
        raise UserError(  # transformers would follow it in its KV cache, and not in training
            f"sliding-window attention is not supported in a {config['model_type']}. If the model is a Mistral, say "
            "so in its model_type."
        )
    return None


def _layer_types(family: Family, config: Mapping[str, Any]) -> tuple[tuple[str, ...], int | None]:
    """Each layer's type, or nothing if all have full attention; and the window of those that slide."""
    layers, window, types = positive(config, "num_hidden_layers"), _window(family, config), config.get("layer_types")
    if window and (family.windows == "all layers" or not (types or family.has_window_switch)):
        types = [SLIDING] * layers
    elif not types and family.is_hybrid:
        interval = positive(config, "full_attention_interval", 4)
        types = [LINEAR if (layer + 1) % interval else FULL for layer in range(layers)]
    elif not types and window:
        first = 0 if config.get("max_window_layers") == 0 else positive(config, "max_window_layers", 28)
        types = [FULL if layer < first else SLIDING for layer in range(layers)]
    if not isinstance(types or [], list):
        raise UserError("layer_types must be a list.")
    if not types or (all(name == FULL for name in types) and not family.is_hybrid):
        return (), None
    allowed = [FULL, *([SLIDING] if window else []), *([LINEAR] if family.is_hybrid else [])]
    for name in (name for name in types if name not in allowed):
        name_or_kind = "sliding-window attention" if name == SLIDING else name
        may_slide = name == SLIDING and family.windows != "none"
        remedy = "Give it a sliding_window, and turn that on." if may_slide else "Use another model."
        raise UserError(
            f"layer_types has {name_or_kind}, which is not supported in this {config['model_type']}. {remedy}"
        )
    if len(types) != layers:
        raise UserError(f"layer_types lists {len(types)} layers, and num_hidden_layers is {layers}. Make them agree.")
    return tuple(types), window


def _parse_delta_net(config: Mapping[str, Any]) -> DeltaNetSizes:
    net = DeltaNetSizes(
        key_heads=positive(config, "linear_num_key_heads", 16),
        value_heads=positive(config, "linear_num_value_heads", 32),
        key_dim=positive(config, "linear_key_head_dim", 128),
        value_dim=positive(config, "linear_value_head_dim", 128),
        conv_width=positive(config, "linear_conv_kernel_dim", 4),
    )
    if net.value_heads % net.key_heads:
        raise UserError(
            f"linear_num_value_heads ({net.value_heads}) must be a multiple of linear_num_key_heads ({net.key_heads})."
        )
    return net


def _parse_experts(family: Family, config: Mapping[str, Any], layers: int) -> ExpertSizes | None:
    shares = family.has_shared_expert
    counts = {positive(config, name) for name in ("num_experts", "num_local_experts") if config.get(name) is not None}
    if len(counts) > 1:
        raise UserError("num_experts and num_local_experts differ. Keep the right one.")
    count, per_token = min(counts, default=256 if shares else 128), positive(config, "num_experts_per_tok", 8)
    if per_token > count:
        raise UserError(f"num_experts_per_tok ({per_token}) is more than the {count} experts.")
    listed, step = config.get("mlp_only_layers") or [], positive(config, "decoder_sparse_step", 1)
    if not isinstance(listed, list):
        raise UserError("mlp_only_layers must be a list.")
    weight = config.get("router_aux_loss_coef", 0.001) and positive(config, "router_aux_loss_coef", 0.001, whole=False)
    experts = ExpertSizes(
        count=count,
        per_token=per_token,
        intermediate_size=positive(config, "moe_intermediate_size", 512 if shares else 768),
        shared_size=positive(config, "shared_expert_intermediate_size", 512) if shares else 0,
        renormalises=shares or bool(config.get("norm_topk_prob")),
        dense_layers=() if shares else tuple(n for n in range(layers) if n in listed or (n + 1) % step),
        balance_weight=float(weight or 0),
        asks_for_balance=bool(config.get("output_router_logits")),
    )
    return experts if len(experts.dense_layers) < layers else None
