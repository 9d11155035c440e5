"""A model's answers to prompts, and their scores. Training, `generate`, `eval` and the Python API all come here."""

import contextlib
import dataclasses
import functools
import itertools
import numbers
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import rich.console
import rich.progress

from jtrain import messages
from jtrain.config.keys import find_key, with_values
from jtrain.config.schema import GenerationSettings, Settings
from jtrain.data.chat_turns import ChatOptions
from jtrain.data.conversations import is_message
from jtrain.data.given_records import as_json, rows_of
from jtrain.data.prompts import Prompt, PromptReader
from jtrain.data.readers import Record
from jtrain.data.record_forms import Columns
from jtrain.errors import UserError
from jtrain.files import digest
from jtrain.jobs.model import Model
from jtrain.parallel import processes
from jtrain.parameters import Weights
from jtrain.sampling.choice import Choice
from jtrain.sampling.sampler import Sampler
from jtrain.sampling.scheduler import Completion, Request
from jtrain.sampling.scorers import Scorer
from jtrain.train.metrics import Scored

_WRONG_ANSWERS, _SHOWN_CHARACTERS = 20, 1000


@dataclass
class Answerer:
    """It is given the weights with each call, so it serves a model that trains as well as one that is loaded."""

    model: Model
    is_for_chat: bool
    """Whether prompts that are text go through the chat template."""
    shows_progress: bool = True

    @functools.cached_property
    def sampler(self) -> Sampler:
        return self.model.sampler(self.model.local_layout())

    def reader(self, *, raw: bool = False, system: str | None = None) -> PromptReader:
        """For the user's records, by the config's keys."""
        data, files, is_raw = (
            self.model.settings.data,
            self.model.files,
            raw or not (self.is_for_chat and self.model.files.tokenizer.templates),
        )
        if system is not None and is_raw:
            raise UserError("--system needs a chat template, and none is in use. Put its text into the prompt.")
        columns, chat = Columns(data.input_column, data.output_column), ChatOptions(system=system, date=self.model.date)
        return PromptReader(files.tokenizer, files.arch.max_positions, columns, chat, is_raw, data.skip_bad_records)

    def text_prompt(self, text: str, reader: PromptReader) -> Prompt:
        """What a user has typed. Unlike a record's field, it is text whatever it looks like."""
        is_chat = not reader.is_raw
        ids = self.model.files.prompt_ids(text, chat=is_chat, system=reader.chat.system)
        return Prompt(repr(text[:30]), {}, ids=ids, written=text, is_chat=is_chat)

    def requests(
        self, prompts: Sequence[Prompt], generation: GenerationSettings, seed: int, samples: int = 1
    ) -> list[Request]:
        """For each prompt, one for each sample. Its draws follow from the seed and from those two numbers alone."""
        files, most = self.model.files, generation.max_new_tokens or self.model.settings.max_new_tokens
        turn_ends = files.tokenizer.end_of_turn_ids() if any(prompt.is_chat for prompt in prompts) else []
        text_ends, requests = files.stop_ids, []
        for number, prompt in enumerate(prompts):
            room, stop_ids = (
                files.arch.max_positions - len(prompt.ids),
                text_ends + (turn_ends if prompt.is_chat else []),
            )
            requests += [
                Request(prompt.ids, min(most, room), stop_ids, (sample, number, seed)) for sample in range(samples)
            ]
        return requests

    def in_order(
        self, weights: Weights, requests: Sequence[Request], generation: GenerationSettings
    ) -> Iterator[Completion]:
        """Yields each completion once those before it have ended too."""
        ended: dict[int, Completion] = {}
        due = 0
        with _progress_bar(len(requests), self.shows_progress) as advance:
            for completion in self.sampler.generate(weights, requests, choice_of(generation), generation.batch_size):
                advance()
                ended[completion.number] = completion
                while due in ended:
                    yield ended.pop(due)
                    due += 1

    def text_of(self, completion: Completion) -> str:
        return self.model.files.tokenizer.decode(completion.text_ids)

    def generate(
        self,
        weights: Callable[[], Weights],
        prompts: Any,
        *,
        seed: int | None = None,
        system: str | None = None,
        raw: bool = False,
        **options: Any,
    ) -> Any:
        """The public `generate` of a model and of a trainer. `options` are the keys of the section `generation`."""
        generation = changed_generation(self.model.settings, options, seed)
        is_one = isinstance(prompts, str)
        read = self._given_prompts([prompts] if is_one else prompts, self.reader(raw=raw, system=system))
        if seed is None:
            seed = processes.on_primary(lambda: secrets.randbits(63))
        requests = self.requests(read, generation, seed)
        texts = [self.text_of(completion) for completion in self.in_order(weights(), requests, generation)]
        return texts[0] if is_one else texts

    def _given_prompts(self, items: Any, reader: PromptReader) -> list[Prompt]:
        prompts: list[Prompt] = []
        for index, item in enumerate(map(as_json, rows_of(items, "prompts"))):
            place = f"prompts[{index}]"
            if is_message(item):
                raise UserError(f"{place} is one message. Give a list of prompts, each a text or a list of messages.")
            if isinstance(item, str):
                prompts.append(self.text_prompt(item, reader))
                continue
            if not isinstance(item, list | dict):
                raise UserError(f"{place} is a {type(item).__name__}. Give a text, a list of messages, or a record.")
            columns = reader.columns if isinstance(item, dict) else Columns()
            record = Record(place, item if isinstance(item, dict) else {"prompt": item})
            prompts += dataclasses.replace(reader, columns=columns, skip_bad_records=False).read([record])
            if prompts[-1].error:
                raise UserError(f"{place}: {prompts[-1].error}")
        return prompts

    def score(
        self, weights: Weights, prompts: Sequence[Prompt], scorers: Sequence[Scorer], settings: Settings
    ) -> Scored:
        """The seed is the run's, so that two models, or two steps of one, get the same draws."""
        generation = dataclasses.replace(settings.generation, max_new_tokens=settings.max_new_tokens)
        completions = list(
            self.in_order(weights, self.requests(prompts, generation, settings.training.seed), generation)
        )
        return self.score_completions(prompts, completions, scorers)

    def score_completions(
        self, prompts: Sequence[Prompt], completions: Sequence[Completion], scorers: Sequence[Scorer]
    ) -> Scored:
        texts, ids = list(map(self.text_of, completions)), [completion.ids for completion in completions]
        scores = processes.on_primary(lambda: {scorer.name: scorer(prompts, texts, ids) for scorer in scorers})
        answers = [[completion.ids, completion.finish_reason] for completion in completions]
        return Scored(scores, _wrong_answers(prompts, texts, scores), answers)


@dataclass
class Loaded:
    """A model for inference. Its weights are loaded when they are first needed, and then kept."""

    model: Model

    @functools.cached_property
    def weights(self) -> Weights:
        return self.model.load(self.model.local_layout())

    @functools.cached_property
    def answerer(self) -> Answerer:
        return Answerer(self.model, self.model.is_for_chat)

    def unload(self) -> None:
        vars(self).pop("weights", None)


def choice_of(generation: GenerationSettings) -> Choice:
    return Choice.of(generation.temperature or 0, generation.top_p, generation.top_k)


def changed_generation(
    settings: Settings, options: Mapping[str, Any], seed: int | None = None, warns: bool = True
) -> GenerationSettings:
    """The config's section with these keys changed. None changes nothing."""
    keys = {find_key(f"generation.{name}").name: value for name, value in options.items() if value is not None}
    generation = with_values(settings, {name: find_key(name).parse(value) for name, value in keys.items()}).generation
    if seed is not None and (not isinstance(seed, numbers.Integral) or seed < 0):
        raise UserError(f"The seed must be a whole number, 0 or more, not {seed!r}.")
    idle = {"top_p": generation.top_p < 1, "top_k": generation.top_k, "the seed": seed is not None}
    names = [name for name, is_set in idle.items() if is_set]
    if warns and names and not generation.temperature:
        messages.warn(f"Greedy decoding has no use for {' or '.join(names)}. Set a temperature above 0 to sample.")
    return generation


def prompts_to_score(prompts: Iterable[Prompt], scorers: Sequence[Scorer], most: int | None) -> list[Prompt]:
    """The first that can be answered. The scorers must suit them."""
    left_out: list[Prompt] = []

    def answerable() -> Iterator[Prompt]:
        for prompt in prompts:
            if prompt.error:
                left_out.append(prompt)
            else:
                yield prompt

    kept = list(itertools.islice(answerable(), most))
    first = f" The first is {left_out[0].place}: {left_out[0].error}" if left_out else ""
    if not kept:
        raise UserError(f"The validation data has no prompt to answer, so there can be no metrics.{first}")
    if left_out:
        messages.warn(f"The metrics leave out {len(left_out):,} records that cannot be answered.{first}")
    for scorer in scorers:
        scorer.require_suited(kept)
    return kept


def scoring_fingerprint(prompts: Sequence[Prompt], settings: Settings) -> str:
    """Of what decides a model's scores, besides the scorers."""
    generation = settings.generation
    drawn = [generation.temperature, generation.top_p, generation.top_k, settings.training.seed]
    asked = [(prompt.ids, prompt.reference) for prompt in prompts]
    return digest(asked, settings.max_new_tokens, drawn if generation.temperature else None)


def shown_prompt(prompt: Prompt) -> str:
    """Its end, for the log."""
    return (prompt.written if isinstance(prompt.written, str) else prompt.written[-1]["content"])[-_SHOWN_CHARACTERS:]


def _wrong_answers(prompts: Sequence[Prompt], texts: Sequence[str], scores: dict[str, list]) -> list[dict[str, Any]]:
    """Some of those with a score below 1, the lowest first."""
    by_record = [dict(zip(scores, own, strict=True)) for own in zip(*scores.values(), strict=True)]
    shortfalls = [sum(max(1 - score, 0) for score in own.values() if score is not None) for own in by_record]
    worst = sorted((index for index, amount in enumerate(shortfalls) if amount), key=lambda index: -shortfalls[index])
    shown = []
    for index in worst[:_WRONG_ANSWERS]:
        reference = prompts[index].reference
        shown.append(
            {
                "place": prompts[index].place,
                "prompt": shown_prompt(prompts[index]),
                "reference": reference and reference[:_SHOWN_CHARACTERS],
                "generated": texts[index][:_SHOWN_CHARACTERS],
                "scores": by_record[index],
            }
        )
    return shown


@contextlib.contextmanager
def _progress_bar(total: int, is_wanted: bool) -> Iterator[Callable[[], None]]:
    console = rich.console.Console(stderr=True, force_jupyter=False)
    columns = *rich.progress.Progress.get_default_columns(), rich.progress.MofNCompleteColumn()
    is_shown = is_wanted and console.is_interactive and total > 1 and processes.is_primary()
    with rich.progress.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not is_shown
    ) as bar:
        yield functools.partial(bar.advance, bar.add_task("Generating", total=total))
