"""From a prompt's text to the model's answer."""

from collections.abc import Callable, Iterator

from jtrain.assemble.machine import Machine
from jtrain.assemble.model import ModelFiles
from jtrain.assemble.program import compiler_options, compute_dtype
from jtrain.config.schema import Settings
from jtrain.errors import UserError
from jtrain.models.blueprint import Blueprint
from jtrain.models.generation import Generator, Sampling
from jtrain.nn.names import Weights


def prompt_ids(model: ModelFiles, prompt: str, *, chat: bool, system: str | None = None) -> list[int]:
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError:
        raise UserError("The prompt is not Unicode text. Check the terminal's encoding.") from None
    ids = model.tokenizer.encode_prompt(prompt, chat=chat, system=system) or [model.tokenizer.eos_id]
    if len(ids) >= model.arch.max_positions:
        raise UserError(f"The prompt has {len(ids)} tokens, and the model {model.arch.max_positions} positions in all.")
    return ids


def make_answerer(
    settings: Settings, model: ModelFiles, blueprint: Blueprint, machine: Machine, *, chat: bool
) -> Callable[[Weights, list[int], Sampling], Iterator[str]]:
    tokenizer = model.tokenizer
    dtype, options = compute_dtype(settings, machine.target), compiler_options(settings, machine)
    generator = Generator(blueprint, machine.plan, dtype, tokenizer.size, options)
    stop_ids = {*model.stop_ids, *(tokenizer.end_of_turn_ids() if chat else ())}

    def answer(weights: Weights, prompt: list[int], sampling: Sampling) -> Iterator[str]:
        return tokenizer.decode_as_they_come(generator.continuation(weights, prompt, stop_ids, sampling))

    return answer
