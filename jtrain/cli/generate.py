"""Answer a prompt with a run, an adapter or a model."""

import argparse
from typing import Any

from jtrain import messages
from jtrain.cli.overrides import BASE_KEYS, TEMPLATE_KEYS, require_only
from jtrain.errors import UserError

_KEYS = (*BASE_KEYS, *TEMPLATE_KEYS, "training.mixed_precision", "kernels.nf4", "sharding.zero_stage")
_FOLDER_KEYS = ("lora.quantize_base", "lora.double_quantize", "training.allow_changed_inputs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="RUN_DIR_OR_MODEL", help="a run, an adapter or model folder, or a Hub id")
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument("--system", metavar="TEXT", help="a system turn; default: the template's own")
    parser.add_argument("--raw", action="store_true", help="continue the prompt as it is, with no chat template")
    parser.add_argument("--max-new-tokens", type=int, default=256, metavar="N", help="default: 256")
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, which is greedy")
    parser.add_argument("--top-p", type=float, default=1.0, metavar="P", help="sample from the likeliest P of the mass")
    parser.add_argument("--seed", type=int, metavar="N", help="default: another sample each time")


def _check(arguments: argparse.Namespace) -> None:
    for flag, holds, limit in (
        ("--max-new-tokens", arguments.max_new_tokens >= 1, "at least 1"),
        ("--temperature", arguments.temperature >= 0, "0 or more"),
        ("--top-p", 0 < arguments.top_p <= 1, "above 0 and at most 1"),
        ("--seed", (arguments.seed or 0) >= 0, "0 or more"),
    ):
        if not holds:
            raise UserError(f"{flag} must be {limit}.")
    if arguments.temperature == 0 and (arguments.top_p < 1 or arguments.seed is not None):
        messages.warn("--top-p and --seed have no effect on greedy decoding. Set --temperature above 0 to sample.")


def run(arguments: argparse.Namespace, overrides: dict[str, Any]) -> int:
    _check(arguments)

    from jtrain.jobs import answers, loaded
    from jtrain.parallel import launch
    from jtrain.parallel.layout import Machine
    from jtrain.run.directory import RunDirectory
    from jtrain.sampling.sampler import Sampling

    launch.start(preallocate=False)
    directory = RunDirectory(arguments.model)
    if directory.holds_run():
        require_only(overrides, _KEYS, "generating from a run")
        model = loaded.trained_model(directory, overrides)
    else:
        require_only(overrides, (*_KEYS, *_FOLDER_KEYS), "generating")
        model = loaded.folder_model(arguments.model, overrides)
    chat = not arguments.raw and model.files.tokenizer.template is not None
    if chat and not model.is_for_chat:
        messages.note("This model has never seen a conversation, so the prompt is continued as it is.")
        chat = False
    if arguments.system is not None and not chat:
        raise UserError("--system needs a chat template, and none is in use. Put its text into --prompt.")
    prompt = answers.prompt_ids(model.files, arguments.prompt, chat=chat, system=arguments.system)

    machine = Machine.local().sharded(model.settings.sharding)
    answer = answers.make_answerer(model.settings, model.files, model.blueprint, machine, chat=chat, streams=True)
    sampling = Sampling(arguments.max_new_tokens, arguments.temperature, arguments.top_p, arguments.seed)
    weights = model.load(machine)
    try:
        for piece in answer(weights, prompt, sampling):
            print(messages.printable(piece), end="", flush=True)
    finally:
        print()  # an error begins on its own line
    return 0
