"""From a prompt's text to the model's answer."""

from collections.abc import Callable, Iterator

from jtrain.config.schema import Settings
from jtrain.data.tokenizer import MOST_AT_ONCE
from jtrain.errors import UserError
from jtrain.jobs.language_step import compiler_options, compute_dtype
from jtrain.jobs.model import ModelFiles
from jtrain.models.spec import Blueprint
from jtrain.parallel.layout import Machine
from jtrain.parameters import Weights
from jtrain.sampling.sampler import NotFiniteError, Sampler, Sampling


def prompt_ids(model: ModelFiles, prompt: str, *, chat: bool, system: str | None = None) -> list[int]:
    length, positions = len(prompt) + len(system or ""), model.arch.max_positions
    subject = f"The prompt {prompt[:30]!r}{'...' if len(prompt) > 30 else ''}"
    if length > MOST_AT_ONCE:
        raise UserError(f"{subject} is longer than the limit of {MOST_AT_ONCE:,} characters. Shorten it.")
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not Unicode text. Check the terminal's encoding.") from None
    ids = model.tokenizer.encode_prompt(prompt, chat=chat, system=system, most=positions - 1)
    if ids is None:
        raise UserError(
            f"{subject} leaves no room for an answer within the model's limit of {positions} positions. "
            "Shorten it, or the system message."
        )
    return ids or [model.tokenizer.eos_id]


def make_answerer(
    settings: Settings, model: ModelFiles, blueprint: Blueprint, machine: Machine, *, chat: bool, streams: bool = False
) -> Callable[[Weights, list[int], Sampling], Iterator[str]]:
    """Logits that are not finite are an error if it `streams`. Otherwise the answer says so, and training goes on."""
    tokenizer = model.tokenizer
    dtype, options = compute_dtype(settings, machine.target), compiler_options(settings, machine)
    generator = Sampler(blueprint, machine.plan, dtype, tokenizer.size, options)
    stop_ids = {*model.stop_ids, *(tokenizer.end_of_turn_ids() if chat else ())}

    def stream(weights: Weights, prompt: list[int], sampling: Sampling) -> Iterator[str]:
        return tokenizer.decode_as_they_come(generator.continuation(weights, prompt, stop_ids, sampling))

    def whole(weights: Weights, prompt: list[int], sampling: Sampling) -> Iterator[str]:
        try:
            yield "".join(stream(weights, prompt, sampling))
        except NotFiniteError:
            yield "[no answer: the model's logits are not finite]"

    return stream if streams else whole
