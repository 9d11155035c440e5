"""The gated delta rule in chunks, as matmuls in plain XLA, for any device. Memory is linear in the length.

Each token adds `k u'` to the state, where its update `u` depends on those before it. Within a chunk they all come from
one unit-triangular system, so only the state passes from chunk to chunk. A token builds on the tokens that `Segments`
lets it see, which is how the state restarts at each document. Where prompts are shared, a second state holds that of
the latest prompt, for its further replies to start from.

Axes: b batch, t position, n chunk, i and j tokens of a chunk, h head, k key size, v value size, s and z the states.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from jtrain.kernels.attention.flash import SAVED_NAME, Segments
from jtrain.kernels.delta_rule.reference import Inputs
from jtrain.kernels.mixed import mixed_einsum

CHUNK = 64
_MOST_CHUNKS_IN_A_SPAN = 16  # the backward pass recomputes a span at a time, from the state at its start


class _Links(NamedTuple):
    """What each token builds on."""

    visible_nbij: Array
    inherits_nsbi: Array
    """Whether it builds on each of the states that enter its chunk."""
    leaves_nsbi: Array
    """Whether each state leaves the chunk as this token has it. If none does, the state passes through."""


def delta_rule(inputs: Inputs, segments: Segments) -> Array:
    """`[b, t, h, v]`. The matmuls take the type of `v`, and sum in fp32."""
    return _joined(_outputs(*_in_spans(inputs, segments)), inputs)


def outputs_and_updates(inputs: Inputs, segments: Segments) -> tuple[Array, Array]:
    """Both `[b, t, h, v]`. It is for `state_after`, and not for a gradient."""
    outputs, updates, _ = _scan(*_in_spans(inputs, segments))
    return _joined(outputs, inputs), _joined(updates, inputs)


def state_after(inputs: Inputs, updates_thv: Array, is_own_t: Array) -> Array:
    """`[h, k, v]`, after the document that has these tokens of one sequence."""
    own_th = jnp.where(is_own_t[:, None], inputs.log_decay, 0)
    later_th = jnp.pad(lax.cumsum(own_th[1:], reverse=True), ((0, 1), (0, 0)))
    keys_thk = inputs.k * jnp.where(is_own_t[:, None], jnp.exp(later_th), 0)[..., None]
    return mixed_einsum(updates_thv.dtype, "thk,thv->hkv", keys_thk, updates_thv)


def _in_spans(inputs: Inputs, segments: Segments) -> tuple[Inputs, _Links]:
    """The inputs as `[span, n, b, h, i, ...]`."""
    batch, length = segments.starts.shape
    spans = math.ceil(length / (CHUNK * _MOST_CHUNKS_IN_A_SPAN))
    chunks = spans * math.ceil(length / (CHUNK * spans))

    def split(x: Array) -> Array:
        x = jnp.pad(x, [(0, chunks * CHUNK - length if axis == 1 else 0) for axis in range(x.ndim)])
        return jnp.moveaxis(x.reshape(batch, chunks, CHUNK, *x.shape[2:]), (0, 3), (1, 2))

    in_chunks = jax.tree.map(split, inputs), _links(segments.padded(chunks * CHUNK))
    return jax.tree.map(lambda x: x.reshape(spans, -1, *x.shape[1:]), in_chunks)


def _joined(x: Array, inputs: Inputs) -> Array:
    batch, length, heads, size = inputs.v.shape
    return x.transpose(2, 0, 1, 4, 3, 5).reshape(batch, -1, heads, size)[:, :length]


def _links(segments: Segments) -> _Links:
    batch, length = segments.starts.shape
    index_t, firsts_n = jnp.arange(length), jnp.arange(0, length, CHUNK)
    visible_nbij = jax.vmap(lambda first: segments.visible(first, CHUNK, first + jnp.arange(CHUNK)))(firsts_n)
    first_t = index_t // CHUNK * CHUNK
    inherits, leaves = [segments.starts < first_t], [jnp.broadcast_to(index_t % CHUNK == CHUNK - 1, (batch, length))]
    if segments.prompts is not None:
        starts, ends = segments.prompts
        inherits[0] |= (starts < first_t) & (first_t < ends)
        inherits.append(~inherits[0] & (starts < ends) & (ends <= first_t))
        ends_prompt_bt = segments.ends > jnp.pad(segments.ends[:, 1:], ((0, 0), (0, 1)), constant_values=length)
        latest_bn = jnp.where(ends_prompt_bt, index_t, -1).reshape(batch, -1, CHUNK).max(-1)
        leaves.append(index_t == jnp.repeat(latest_bn, CHUNK, axis=1))
    flags = (jnp.stack(x).reshape(len(x), batch, -1, CHUNK).transpose(2, 0, 1, 3) for x in (inherits, leaves))
    return _Links(visible_nbij, *flags)


def _span(states_sbhkv: Array, inputs: Inputs, links: _Links) -> tuple[Array, Array, Array]:
    """The states after some chunks, their outputs, and their updates."""
    q, k, v, log_decay, beta = inputs
    product = functools.partial(mixed_einsum, v.dtype)
    visible_nb1ij = links.visible_nbij[:, :, None]
    total_nbhi = jnp.where(visible_nb1ij, log_decay[..., None, :], 0).sum(-1)
    decay_nbhij = jnp.exp(jnp.where(visible_nb1ij, total_nbhi[..., None] - total_nbhi[..., None, :], -jnp.inf))
    inherited_nsbhi = jnp.where(links.inherits_nsbi[:, :, :, None], jnp.exp(total_nbhi)[:, None], 0)

    system = beta[..., None] * decay_nbhij * product("nbhik,nbhjk->nbhij", k, k)
    inverse = _inverse(system) * beta[..., None, :]
    from_values = product("nbhij,nbhjv->nbhiv", inverse, v)
    from_states = product("nsbhij,nbhjk->nsbhik", inverse[:, None] * inherited_nsbhi[..., None, :], k).astype(v.dtype)

    leaves_nsb1i = links.leaves_nsbi[:, :, :, None]
    to_end_nsbhj = jnp.where(leaves_nsb1i[..., None], decay_nbhij[:, None], 0).sum(-2)
    kept_nszbh = jnp.where(leaves_nsb1i[:, :, None], inherited_nsbhi[:, None], 0).sum(-1)
    kept_nszbh += jnp.eye(len(states_sbhkv))[:, :, None, None] * ~leaves_nsb1i.any(-1)[:, :, None]
    keys_nsbhjk = (k[:, None] * to_end_nsbhj[..., None]).astype(v.dtype)

    def chunk(states_sbhkv: Array, each: tuple) -> tuple[Array, tuple]:
        from_values, from_states, kept_szbh, keys_sbhjk = each
        entering = states_sbhkv.astype(v.dtype)
        updates = (from_values - product("sbhik,sbhkv->sbhiv", from_states, entering).sum(0)).astype(v.dtype)
        added = product("sbhjk,sbhjv->sbhkv", keys_sbhjk, jnp.broadcast_to(updates, (len(entering), *updates.shape)))
        return (kept_szbh[..., None, None] * states_sbhkv).sum(1) + added, (entering, updates)

    states_sbhkv, stacked = lax.scan(chunk, states_sbhkv, (from_values, from_states, kept_nszbh, keys_nsbhjk))
    entering, updates = stacked
    outputs = product("nsbhik,nsbhkv->nsbhiv", q[:, None] * inherited_nsbhi[..., None], entering).sum(1)
    outputs += product("nbhij,nbhjv->nbhiv", decay_nbhij * product("nbhik,nbhjk->nbhij", q, k), updates)
    return states_sbhkv, outputs.astype(v.dtype), updates


@jax.custom_vjp
def _inverse(system_ij: Array) -> Array:
    """Of the identity plus what is below the diagonal. Each turn joins pairs of inverted blocks on the diagonal.

    `lax.linalg.triangular_solve` can deadlock on a CPU, where it blocks a thread of the pool that it waits for.
    """
    rows, columns = jnp.indices((CHUNK, CHUNK))

    def between_blocks(level: Array | int) -> Array:
        return jnp.where((rows > columns) & ((rows ^ columns) >> level == 1), system_ij, 0)

    def join(level: Array, inverse_ij: Array) -> Array:
        return inverse_ij - inverse_ij @ between_blocks(level) @ inverse_ij

    return lax.fori_loop(1, CHUNK.bit_length() - 1, join, jnp.eye(CHUNK) - between_blocks(0))


_inverse.defvjp(
    lambda system: (_inverse(system),) * 2, lambda inverse, d: (-jnp.tril(inverse.mT @ d @ inverse.mT, -1),)
)


def _scan(inputs: Inputs, links: _Links) -> tuple[Array, Array, Array]:
    """The outputs, the updates, and the states at the start of each span."""

    def scanned(states: Array, span: tuple[Inputs, _Links]) -> tuple[Array, tuple[Array, Array, Array]]:
        after, outputs, updates = _span(states, *span)
        return after, (outputs, updates, states)

    _, _, batch, heads, _, key_size = inputs.k.shape
    empty = jnp.zeros((links.inherits_nsbi.shape[2], batch, heads, key_size, inputs.v.shape[-1]), jnp.float32)
    return lax.scan(scanned, empty, (inputs, links))[1]


@jax.custom_vjp
def _outputs(inputs: Inputs, links: _Links) -> Array:
    return _scan(inputs, links)[0]


def _forward(inputs: Inputs, links: _Links) -> tuple[Array, tuple]:
    outputs, _, states = (checkpoint_name(x, SAVED_NAME) for x in _scan(inputs, links))
    return outputs, (states, inputs, links)


def _backward(saved: tuple, d_outputs: Array) -> tuple[Inputs, None]:
    def scanned(d_states: Array, span: tuple) -> tuple[Array, Inputs]:
        (states, inputs, links), d_outputs = span
        (*_, updates), pull_back = jax.vjp(functools.partial(_span, links=links), states, inputs)
        return pull_back((d_states, d_outputs, jnp.zeros_like(updates)))

    return lax.scan(scanned, jnp.zeros_like(saved[0][0]), (saved, d_outputs), reverse=True)[1], None


_outputs.defvjp(_forward, _backward)
