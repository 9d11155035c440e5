"""Scorers: functions with the signature of TRL's reward functions. Finding them by name, and calling them safely."""

import asyncio
import contextlib
import copy
import functools
import importlib.util
import inspect
import itertools
import math
import statistics
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from jtrain.data.prompts import Prompt
from jtrain.errors import UserError, first_line, suggest
from jtrain.files import digest, file_digest
from jtrain.sampling.builtin_scorers import BUILT_IN, WITHOUT_REFERENCE, built_in_scorer

Metric = str | Callable[..., Any]
"""A built-in scorer's name, `FILE.py:function`, or the function itself."""

Scores = list[float | None]

_GIVEN = ("prompts", "completions", "completion_ids", "references")
_EXTRA_CHARACTERS = 200
_TAKEN_NAMES = ("loss", "token_accuracy")


class RewardContext:
    """What TRL gives a reward function besides the data."""

    def __init__(self, step: int = 0, total_steps: int = 1, epoch: float = 0.0) -> None:
        self._values: dict[str, list[float]] = {}
        self.columns: dict[str, list[str]] = {}
        state = SimpleNamespace(global_step=step, max_steps=total_steps, epoch=epoch)
        self.arguments = {"trainer_state": state, "log_metric": self._log_metric, "log_extra": self._log_extra}

    def metrics(self) -> dict[str, float]:
        return {name: statistics.fmean(values) for name, values in self._values.items()}

    def _log_metric(self, name: str, value: float) -> None:
        self._values.setdefault(str(name), []).append(float(value))

    def _log_extra(self, column: str, values: Iterable[Any]) -> None:
        self.columns.setdefault(str(column), []).extend(str(value)[:_EXTRA_CHARACTERS] for value in values)


@dataclass(frozen=True)
class Scorer:
    name: str
    function: Callable[..., Any]
    version: str | None = None
    """A hash of its source, so that a resumed run does not compare the scores of two. None if it is built in."""
    is_reward: bool = False
    """A reward's `**kwargs` get the `RewardContext` too. Any other scorer gets what it names of that."""
    columns: tuple[str, ...] = ()
    """Those that it gets even if no record of a call has them, as may happen in a step."""

    def require_suited(self, prompts: Sequence[Prompt]) -> None:
        """Refuses what is sure to fail or to score nothing, before any answer is generated."""
        columns = [name for name in column_names(prompts, self.columns) if name not in _GIVEN]
        for name, parameter in self._parameters.items():
            is_needed = parameter.default is parameter.empty and "VAR_" not in parameter.kind.name
            if is_needed and (
                name not in (*_GIVEN, *columns, *RewardContext().arguments)
                or parameter.kind == parameter.POSITIONAL_ONLY
            ):
                raise UserError(
                    f"The scorer {self.name} takes {name}, which it will not get. It is given, by keyword: "
                    f"{', '.join([*_GIVEN, *columns])}."
                )
        if len(self.without_reference(prompts)) == len(prompts):
            kind = {"final_number": " with a number", "json_match": " in JSON"}.get(self.name, "")
            raise UserError(
                f"{self.name} compares with a record's last reply, and no record has one{kind}. The first is "
                f"{prompts[0].place}. Choose another metric, or name the reply with data.output_column."
            )

    def without_reference(self, prompts: Sequence[Prompt]) -> list[Prompt]:
        """Those that a built-in scorer can give no score, whatever the answer."""
        if self.version is not None or self.name in WITHOUT_REFERENCE:
            return []
        references = [prompt.reference for prompt in prompts]
        scores = self.function(completions=references, references=references)
        return [prompt for prompt, score in zip(prompts, scores, strict=True) if score is None]

    def __call__(
        self,
        prompts: Sequence[Prompt],
        texts: Sequence[str],
        ids: Sequence[list[int]],
        context: RewardContext | None = None,
    ) -> Scores:
        """A finite number or None for each answer."""
        arguments, context = _arguments(prompts, texts, ids, self.columns), context or RewardContext()
        try:
            result = self._call(arguments, context)
        except Exception as error:
            raise self._failure(prompts, arguments, context, error) from error
        is_list = isinstance(result, Sequence) and not isinstance(result, str)
        if not is_list or len(result) != len(prompts):
            found = f"{len(result):,} scores" if is_list else f"a {type(result).__name__}"
            raise UserError(
                f"The scorer {self.name} returned {found} for the {len(prompts):,} records from {prompts[0].place} on. "
                "Return a list with a number or None for each completion."
            )
        return [self._checked(score, prompt) for score, prompt in zip(result, prompts, strict=True)]

    @functools.cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def _call(self, arguments: dict[str, list], context: RewardContext) -> Any:
        takes_all = any(parameter.kind == parameter.VAR_KEYWORD for parameter in self._parameters.values())
        if not takes_all:
            arguments = {name: value for name, value in arguments.items() if name in self._parameters}
        extra = {
            name: x
            for name, x in context.arguments.items()
            if name in self._parameters or (takes_all and self.is_reward)
        }
        result = self.function(**extra | copy.deepcopy(arguments))  # the next scorer, and validation, must get the same
        if inspect.iscoroutine(result):
            with ThreadPoolExecutor(1) as thread:  # a notebook's own thread has an event loop already
                result = thread.submit(asyncio.run, result).result()
        if inspect.isgenerator(result) or isinstance(result, map):
            return list(result)
        return result.tolist() if hasattr(result, "tolist") else result

    def _failure(
        self, prompts: Sequence[Prompt], arguments: dict[str, list], context: RewardContext, error: Exception
    ) -> UserError:
        """Finds the record by trying each alone."""
        where = f"the {len(prompts):,} records from {prompts[0].place} on, though on none of them alone"
        for index, prompt in enumerate(prompts):
            try:
                self._call({name: values[index : index + 1] for name, values in arguments.items()}, context)
            except Exception as own:
                if type(own) is type(error):
                    answer = arguments["completions"][index]
                    text = answer if isinstance(answer, str) else answer[0]["content"]
                    where, error = f"{prompt.place}, whose answer is {text[:200]!r}", own
                    break
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
        line = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        return UserError(f"The scorer {self.name} failed on {where}: {type(error).__name__}: {first_line(error)}{line}")

    def _checked(self, score: Any, prompt: Prompt) -> float | None:
        if score is None:
            return None
        try:
            if not isinstance(score, str | bytes) and math.isfinite(score):
                return float(score)
        except (TypeError, ValueError, OverflowError):
            pass
        raise UserError(
            f"The scorer {self.name} returned {repr(score)[:60]} for {prompt.place}. Return a finite number, or None "
            "to leave the record out."
        )


def listed(metrics: Metric | Iterable[Metric] | None) -> list[Metric]:
    if metrics is None:
        return []
    return [metrics] if isinstance(metrics, str) or not isinstance(metrics, Iterable) else list(metrics)


def find_scorers(metrics: Sequence[Metric], rewards: Sequence[Metric] = ()) -> list[Scorer]:
    """The rewards, and then the other metrics. This runs the files that they name."""
    named = [*rewards, *metrics]
    scorers = [
        replace(_find(each), is_reward=each in rewards) for at, each in enumerate(named) if each not in named[:at]
    ]
    names = [scorer.name for scorer in scorers]
    for name in names:
        if names.count(name) > 1 or name in _TAKEN_NAMES:
            raise UserError(f"Two metrics would be called {name}. Rename the function, or set its __name__.")
    return scorers


def _find(metric: Metric) -> Scorer:
    if callable(metric):
        named = metric.func if isinstance(metric, functools.partial) and not hasattr(metric, "__name__") else metric
        source = ""
        with contextlib.suppress(OSError, TypeError):  # as for a function that was typed into the interpreter
            source = inspect.getsource(named if inspect.isroutine(named) else type(named))
        return Scorer(getattr(named, "__name__", type(named).__name__), metric, digest(source))
    if not isinstance(metric, str):
        raise UserError(f"A metric must be a name or a function, not {metric!r}.")
    if metric in BUILT_IN:
        return Scorer(metric, built_in_scorer(metric))
    file, _, name = metric.rpartition(":")
    if not file.endswith(".py"):
        raise UserError(f"There is no metric {metric}. {suggest(metric, BUILT_IN)} Name your own as FILE.py:function.")
    functions = {name: value for name, value in _run_file(Path(file).expanduser()).items() if callable(value)}
    if name not in functions:
        own = [name for name in functions if not name.startswith("_")]
        raise UserError(f"{file} has no function {name}. {suggest(name, own) if own else 'It has none at all.'}")
    return Scorer(name, functions[name], file_digest(Path(file).expanduser()))


def _run_file(path: Path) -> dict[str, Any]:
    """As a module, which may import its neighbours."""
    if not path.is_file():
        raise UserError(f"There is no file {path} to take a scorer from. Paths start at the working directory.")
    spec = importlib.util.spec_from_file_location(f"jtrain_scorers_{digest(str(path.resolve()))}", path)
    assert spec is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    if str(path.resolve().parent) not in sys.path:
        sys.path.append(str(path.resolve().parent))
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # cached bytecode could miss a quick edit
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", 1)
        raise UserError(f"{path}, line {line}: {type(error).__name__}: {first_line(error)}") from error
    return vars(module)


def column_names(prompts: Iterable[Prompt], known: Iterable[str] = ()) -> tuple[str, ...]:
    return tuple(dict.fromkeys(itertools.chain(known, *(prompt.fields for prompt in prompts))))


def _arguments(
    prompts: Sequence[Prompt], texts: Sequence[str], ids: Sequence[list[int]], known: Iterable[str]
) -> dict[str, list]:
    def as_reply(prompt: Prompt, text: str | None) -> Any:
        """As in TRL, it is in the form of its prompt."""
        return text if text is None or isinstance(prompt.written, str) else [{"role": "assistant", "content": text}]

    return {name: [prompt.fields.get(name) for prompt in prompts] for name in column_names(prompts, known)} | {
        "prompts": [prompt.written for prompt in prompts],
        "completions": list(map(as_reply, prompts, texts)),
        "completion_ids": list(ids),
        "references": [as_reply(prompt, prompt.reference) for prompt in prompts],
    }
