"""The optimisers, as optax chains, and their learning-rate schedules."""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from jtrain.config.schema import MUON_MOMENTUM, OptimizerSettings, TrainingSettings
from jtrain.kernels.rounding import round_stochastically, to_fp32
from jtrain.parallel.layout import SHARD, Layout, Role
from jtrain.parameters import Kind, Parameters, Weights
from jtrain.train.guards import select

# Checkpoints hold each link's state under these names, which also let links come and go between resumes.
_MOMENTS, _RATE, _OWN = "moments", "rate", "own"

_WARMUP_SHARE = 0.03
_WSD_DECAY_SHARE = 0.2

_NEWTON_SCHULZ, _NEWTON_SCHULZ_STEPS = (3.4445, -4.7750, 2.0315), 5
_MUON_RMS = 0.2  # about that of AdamW's updates, so that one learning rate serves both (Liu et al. 2025)


@dataclass(frozen=True)
class Schedule:
    """The rate of the update that follows `count` others. The first and the last update have a rate above zero."""

    kind: str
    peak: float
    warmup_steps: int
    total_steps: int

    @classmethod
    def of(cls, training: TrainingSettings, peak: float, total_steps: int) -> "Schedule":
        usual = 0 if training.lr_scheduler == "constant" else round(_WARMUP_SHARE * total_steps)
        warmup_steps = usual if training.warmup_steps is None else training.warmup_steps
        return cls(training.lr_scheduler, peak, warmup_steps, total_steps)

    def __call__(self, count: Any) -> Array:
        count = jnp.asarray(count, jnp.float32)
        decay_steps = self.total_steps - self.warmup_steps
        if self.kind == "wsd":
            decay_steps = min(decay_steps, round(_WSD_DECAY_SHARE * self.total_steps))
        left = jnp.clip((self.total_steps - count) / max(decay_steps, 1), 0, 1)
        cosine = jnp.sin(jnp.pi / 2 * left) ** 2
        decay = {"constant": jnp.ones_like(left), "linear": left, "wsd": left, "cosine": cosine}[self.kind]
        return self.peak * jnp.where(count < self.warmup_steps, (count + 1) / max(self.warmup_steps, 1), decay)


@dataclass(frozen=True)
class Optimizer:
    chain: optax.GradientTransformation
    schedule: Schedule | None = None
    """None if the chain is the user's own."""
    rounds_stochastically: bool = False
    """Weights and moments are kept in bf16, and updated in fp32."""
    is_offloaded: bool = False
    """The moments live in the host's memory, and visit the device for the update, one weight's at a time."""

    @classmethod
    def of_user(cls, transformation: optax.GradientTransformation) -> "Optimizer":
        return cls(optax.named_chain((_OWN, transformation)))

    def apply(
        self, gradient: Weights, weights: Weights, moments: Any, rate_factor: Array, is_skipped: Array
    ) -> tuple[Weights, Any]:
        """The new weights and moments, or the old ones if the step `is_skipped`."""

        def update(gradient: Weights, weights: Weights, moments: Any) -> tuple[Weights, Any]:
            return select(is_skipped, (weights, moments), self._updated(gradient, weights, moments, rate_factor))

        if self.is_offloaded:
            return _one_at_a_time(update, gradient, weights, moments, after=is_skipped)
        return update(gradient, weights, moments)

    def _updated(self, gradient: Weights, weights: Weights, moments: Any, rate_factor: Array) -> tuple[Weights, Any]:
        if not self.rounds_stochastically:
            updates, moments = self.chain.update(gradient, moments, weights)
            return optax.apply_updates(weights, optax.tree.scale(rate_factor, updates)), moments
        updates, exact_moments = self.chain.update(gradient, *to_fp32((moments, weights)))
        exact = optax.apply_updates(to_fp32(weights), optax.tree.scale(rate_factor, updates)), exact_moments
        # The paths in this pair seed the noise, so rearranging it would change how stored runs go on.
        return round_stochastically(exact, (weights, moments), moments[_RATE].count)

    def learning_rate(self, moments: Any, rate_factor: Array) -> Array | None:
        """That of the next update."""
        return self.schedule(moments[_RATE].count) * rate_factor if self.schedule else None


def _one_at_a_time(
    update: Callable[..., tuple[Weights, Any]], gradient: Weights, weights: Weights, moments: Any, after: Array
) -> tuple[Weights, Any]:
    """`update` for each weight in turn, with its moments brought from the host and sent back."""

    def is_by_name(node: Any) -> bool:
        return isinstance(node, dict) and node.keys() <= weights.keys()

    def part_for(name: str) -> Any:
        def pick(node: Any) -> Any:
            return {key: node[key] for key in node.keys() & {name}} if is_by_name(node) else node

        return jax.tree.map(pick, moments, is_leaf=is_by_name)

    # Each barrier keeps XLA from fetching a weight's moments while the activations, or another's, are still there.
    new_weights, parts, done = Weights(), [], after
    for name in weights:
        part = jax.device_put(lax.optimization_barrier((part_for(name), done))[0], jax.memory.Space.Device)
        weight, part = update({name: gradient[name]}, {name: weights[name]}, part)
        done = jax.tree.map(lambda x: jax.device_put(x, jax.memory.Space.Host) if x.ndim else x, part)
        new_weights |= weight
        parts.append(done)

    def joined(*nodes: Any) -> Any:
        return functools.reduce(operator.or_, nodes) if is_by_name(nodes[0]) else nodes[0]

    return new_weights, jax.tree.map(joined, *parts, is_leaf=is_by_name)


def make_chain(
    settings: OptimizerSettings, schedule: Schedule, parameters: Parameters, layout: Layout, lora_plus_ratio: float = 1
) -> optax.GradientTransformation:
    """For the `parameters` that train. It can also update some of them alone, given their part of its state."""
    links = [(_MOMENTS, _moments(settings, parameters, layout))]
    if settings.weight_decay:
        decayed = _for_each(lambda name: parameters[name].decays)
        decay = ("decay", optax.add_decayed_weights(settings.weight_decay, decayed))
        is_decoupled = settings.name in ("adamw", "lamb", "muon")
        links = [*links, decay] if is_decoupled else [decay, *links]
    if settings.name == "lamb":
        links.append(("trust", optax.stateless(functools.partial(_trust_each_layer, parameters))))
    links.append((_RATE, optax.scale_by_learning_rate(schedule)))
    if lora_plus_ratio != 1:
        # After Adam, which would undo a scaling of the gradient.
        groups = _for_each(lambda name: "b" if parameters[name].kind == Kind.LORA_B else "rest")
        scales = {"b": optax.scale(lora_plus_ratio), "rest": optax.identity()}
        links.append(("lora_plus", optax.partition(scales, groups)))
    return optax.named_chain(*links)


def _for_each(label: Callable[[str], Any]) -> Callable[[Any], dict[str, Any]]:
    return lambda weights: {name: label(name) for name in weights}


def _moments(settings: OptimizerSettings, parameters: Parameters, layout: Layout) -> optax.GradientTransformation:
    momentum = optax.trace(settings.momentum) if settings.momentum else optax.identity()
    adam = optax.scale_by_adam(settings.beta1, settings.beta2, settings.eps)
    match settings.name:
        case "sgd":
            return momentum
        case "rmsprop":
            return optax.chain(optax.scale_by_rms(settings.beta2, settings.eps, eps_in_sqrt=False), momentum)
        case "adagrad":
            return optax.scale_by_rss(0.0, settings.eps**2)  # its epsilon is under the root
        case "muon":
            return _muon(settings.momentum or MUON_MOMENTUM, adam, parameters, layout)
    return adam


def _trust_each_layer(parameters: Parameters, updates: Weights, weights: Weights) -> Weights:
    def scale(update: Array, weight: Array) -> Array:
        return optax.scale_by_trust_ratio().update(update, optax.EmptyState(), weight)[0]

    return {
        name: (jax.vmap(scale) if parameters[name].is_stacked else scale)(update, weights[name])
        for name, update in updates.items()
    }


def _muon(
    beta: float, adam: optax.GradientTransformation, parameters: Parameters, layout: Layout
) -> optax.GradientTransformation:
    """Muon (Jordan et al. 2024) orthogonalises each matrix's Nesterov momentum. The other parameters go to `adam`."""
    matrices = [
        name for name, x in parameters.items() if x.kind in (Kind.MATRIX, Kind.EXPERTS, Kind.LORA_A, Kind.LORA_B)
    ]

    def split(tree: Weights) -> tuple[Weights, Weights]:
        own = {name: x for name, x in tree.items() if name in matrices}
        return own, {name: x for name, x in tree.items() if name not in own}

    def init(weights: Weights) -> dict[str, Any]:
        own, others = split(weights)
        return {"momentum": optax.tree.zeros_like(own), "adam": adam.init(others)}

    def update(gradient: Weights, state: dict[str, Any], weights: Any = None) -> tuple[Weights, dict[str, Any]]:
        own, others = split(gradient)
        updates, adam_state = adam.update(others, state["adam"])
        count, momentum = adam_state.count, optax.tree.update_moment(own, state["momentum"], beta, 1)
        ahead = optax.tree.bias_correction(momentum, beta, count + 1)
        now = optax.tree.bias_correction(own, beta, count)
        for name in own:
            orthogonal = _orthogonalise_each(name, beta * ahead[name] + (1 - beta) * now[name], layout)
            updates[name] = orthogonal * (_MUON_RMS * max(orthogonal.shape[-2:]) ** 0.5)
        return updates, {"momentum": momentum, "adam": adam_state}

    return optax.GradientTransformation(init, update)


def _orthogonalise_each(name: str, matrices: Array, layout: Layout) -> Array:
    """Of a matrix or a stack of them. ZeRO splits inside each, so the devices first trade shards for whole layers."""
    axis = layout.split_axis(name, matrices.shape, Role.OPTIMIZER)

    def on_device(local: Array) -> Array:
        stack = local.reshape(-1, *local.shape[-2:])
        if axis is None:
            return lax.map(_orthogonalise, stack).reshape(local.shape)
        padded = jnp.pad(stack, ((0, -len(stack) % layout.shards), (0, 0), (0, 0)))
        whole = lax.all_to_all(padded, SHARD, split_axis=0, concat_axis=3 + axis, tiled=True)
        shards = lax.all_to_all(lax.map(_orthogonalise, whole), SHARD, split_axis=3 + axis, concat_axis=0, tiled=True)
        return shards[: len(stack)].reshape(local.shape)

    spec = layout.specs({name: matrices}, Role.OPTIMIZER)[name]
    return layout.per_device(on_device, (spec,), spec)(matrices)


def _orthogonalise(matrix: Array) -> Array:
    """A Newton-Schulz iteration, which keeps the singular vectors and brings the singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the Gram matrix should be of the shorter side
        return _orthogonalise(matrix.T).T
    a, b, c = _NEWTON_SCHULZ

    def iterate(_: Array, x: Array) -> Array:
        gram = x @ x.T
        return a * x + (b * gram + c * gram @ gram) @ x

    return lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, iterate, matrix / (jnp.linalg.norm(matrix) + 1e-8))
