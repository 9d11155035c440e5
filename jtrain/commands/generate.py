"""`jtrain generate`: streaming the answers to typed prompts, or answering a file of records into a JSONL file.

That file is written as the answers come, and an interrupted one is continued. A hidden file beside it records the
model, the settings and the seed, so that it never mixes the answers of two.
"""

import contextlib
import fcntl
import itertools
import json
import re
import secrets
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from jtrain import messages
from jtrain.config.schema import GenerationSettings
from jtrain.data.given_records import as_json
from jtrain.data.prompts import Prompt, PromptReader
from jtrain.data.sources import find_files
from jtrain.errors import TrainingError, UserError
from jtrain.files import digest, read_cached, require_local, write_cached
from jtrain.jobs.answers import Loaded, choice_of
from jtrain.sampling.scheduler import Request

_ADDED = ("generated", "generated_ids", "finish_reason")
_ESCAPED = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_ELSEWHERE = "Choose another --output, or delete the file."


def stream_answers(
    loaded: Loaded,
    texts: Sequence[str],
    reader: PromptReader,
    generation: GenerationSettings,
    seed: int | None,
    samples: int,
) -> Iterator[Iterator[str]]:
    """For each prompt and sample, the pieces of its answer as they come."""
    answerer = loaded.answerer
    prompts = [answerer.text_prompt(text, reader) for text in texts]
    requests = answerer.requests(prompts, generation, secrets.randbits(63) if seed is None else seed, samples)
    weights, decode = loaded.weights, loaded.model.files.tokenizer.decode_as_they_come
    return (decode(answerer.sampler.stream(weights, request, choice_of(generation))) for request in requests)


def answer_file(
    loaded: Loaded,
    name: str,
    output: str | None,
    reader: PromptReader,
    generation: GenerationSettings,
    seed: int | None,
    samples: int,
) -> None:
    """Writes `samples` lines for each record. With no `output`, they go to standard output."""
    answerer, started = loaded.answerer, time.perf_counter()
    files = find_files(name, "val", "--prompts")
    others = [path for path in files if not output or path.resolve() != Path(output).expanduser().resolve()]
    if not others:
        raise UserError("--output is the file of prompts itself. Choose another.")
    prompts = list(reader.read_files(others, loaded.model.settings.data.encoding))
    _check(prompts, name, samples)
    lines = [(prompt, sample) for prompt in prompts for sample in range(samples)]
    with _Output(output) as out:
        done = out.resume(lines, samples)
        settings = _fingerprint(loaded, reader, generation, samples)
        seed = out.settle(settings, seed if generation.temperature else 0, done)
        requests = answerer.requests(prompts, generation, seed, samples)
        waiting: list[Request] = [request for request in requests[done:] if request.prompt]
        if done:
            messages.note(
                f"{output} has {done:,} of its {len(lines):,} lines. {'Going on.' if waiting else ''}".strip()
            )
        completions = answerer.in_order(loaded.weights, waiting, generation) if waiting else iter(())
        tokens = cut_short = 0
        for prompt, sample in lines[done:]:
            answer: dict[str, Any] = dict.fromkeys(_ADDED) | {"generated_ids": [], "error": prompt.error}
            if not prompt.error:
                completion = next(completions)
                values = answerer.text_of(completion), completion.ids, completion.finish_reason
                answer = dict(zip(_ADDED, values, strict=True))
                tokens, cut_short = tokens + len(completion.ids), cut_short + (completion.finish_reason == "length")
            out.write(_own_fields(prompt, sample, samples) | answer)
        next(completions, None)  # ends the progress bar
    if waiting:
        cut = f" {cut_short:,} were cut short by --max-new-tokens." if cut_short else ""
        seconds = time.perf_counter() - started
        messages.note(f"Wrote {len(waiting):,} answers of {tokens:,} tokens in all, in {seconds:,.0f} s.{cut}")


def _check(prompts: Sequence[Prompt], name: str, samples: int) -> None:
    if not prompts:
        raise UserError(f"--prompts: {name} has no records.")
    failed = [prompt for prompt in prompts if prompt.error]
    if failed:
        messages.warn(
            f"{len(failed):,} of {len(prompts):,} records cannot be answered, and their lines will have an error. "
            f"The first is {failed[0].place}: {failed[0].error}"
        )
    added = {*_ADDED, *(["sample"] if samples > 1 else [])}
    taken = sorted({field for prompt in prompts for field in added.intersection(prompt.fields)})
    if taken:
        messages.warn(f"The records have {', '.join(taken)} already. In the output, the new values take their place.")


def _own_fields(prompt: Prompt, sample: int, samples: int) -> dict[str, Any]:
    return as_json(prompt.fields) | ({"sample": sample} if samples > 1 else {})


def _fingerprint(loaded: Loaded, reader: PromptReader, generation: GenerationSettings, samples: int) -> dict[str, Any]:
    model = loaded.model
    stored = [each.files.fingerprint() for each in (model.base, model.files.adapter) if each]
    weights = stored, model.checkpoint and model.checkpoint.metadata, model.settings.lora.quantize_base
    settings = {name: value for name, value in vars(generation).items() if name != "batch_size"}
    prompting = (
        reader.tokenizer.fingerprint(),
        reader.chat.system,
        reader.is_raw,
        reader.columns.input,
        reader.columns.output,
    )
    return {
        "model": digest(weights),
        "way of prompting": digest(prompting),
        "precision": model.settings.training.mixed_precision,
        "samples": samples,
        **settings,
    }


class _Output:
    def __init__(self, name: str | None) -> None:
        require_local(name or "", "--output")
        self._path = Path(name).expanduser() if name else None
        self._file: IO[bytes] = sys.stdout.buffer
        self._kept_bytes = 0

    def __enter__(self) -> "_Output":
        if self._path:
            try:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("a+b" if self._is_file else "ab", buffering=0)
            except OSError as error:
                raise UserError(f"Cannot write {self._path}: {error.strerror}. Choose another --output.") from None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._path:
            self._file.close()

    @property
    def _is_file(self) -> bool:
        """As opposed to a pipe or a terminal, which cannot be continued."""
        return self._path is not None and (self._path.is_file() or not self._path.exists())

    def resume(self, lines: Sequence[tuple[Prompt, int]], samples: int) -> int:
        """How many of the lines the file has. It must hold nothing else, but for a line that a kill has cut short."""
        if not self._path or not self._is_file:
            return 0
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"Another process is writing {self._path}. Wait for it, or choose another --output."
            ) from None
        except OSError:
            messages.warn(f"{self._path} cannot be locked, so nothing stops a second process from writing it.")
        done = 0
        with self._path.open("rb") as file:
            for written, line in itertools.zip_longest(file, lines):
                if written is None:
                    break
                own = _own_fields(line[0], line[1], samples) if line else None
                if own is not None and not written.endswith(b"\n") and _is_start_of_answer(written, own):
                    break
                if own is None or not written.endswith(b"\n") or not _is_answer(written, own):
                    raise UserError(
                        f"{self._path} exists, and its line {done + 1} is not an answer to these prompts. {_ELSEWHERE}"
                    )
                done, self._kept_bytes = done + 1, self._kept_bytes + len(written)
        return done

    def settle(self, settings: dict[str, Any], seed: int | None, done: int) -> int:
        """Refuses other settings than the file was begun with, and returns the seed. Only now is the file changed."""
        if not self._path or not self._is_file:
            return secrets.randbits(63) if seed is None else seed
        beside = self._path.with_name(f".{self._path.name[:200]}.jtrain")
        begun = read_cached(beside) if done else None
        if seed is None:
            seed = begun["seed"] if begun else secrets.randbits(63)
        settings = settings | {"seed": seed}
        changed = [name for name, value in settings.items() if begun and begun.get(name) != value]
        if changed:
            raise UserError(f"{self._path} was begun with another {' and '.join(changed)}. {_ELSEWHERE}")
        if done and not begun:
            messages.warn(f"{beside} is gone, so nothing says which model and settings wrote {self._path}.")
        with self._explaining_failure():
            write_cached(beside, settings)
            self._file.truncate(self._kept_bytes)
        return seed

    def write(self, line: dict[str, Any]) -> None:
        data = _encoded(line)
        with self._explaining_failure():
            while data:
                data = data[self._file.write(data) :]
            self._file.flush()

    @contextlib.contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise TrainingError(
                f"Writing {self._path or 'the answers'} failed: {error.strerror}. Mend that, and run the same command."
            ) from error


def _encoded(line: dict[str, Any]) -> bytes:
    """Readable in any script, but with JSON's escapes for what could drive a terminal or pass for a line's end."""
    text = _ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", json.dumps(line, ensure_ascii=False))
    return f"{text}\n".encode()


def _is_answer(written: bytes, own: dict[str, Any]) -> bool:
    try:
        line = json.loads(written)
    except (ValueError, RecursionError):
        return False
    kept = {name: value for name, value in own.items() if name not in (*_ADDED, "error")}
    return isinstance(line, dict) and line.keys() >= set(_ADDED) and all(line.get(name) == kept[name] for name in kept)


def _is_start_of_answer(written: bytes, own: dict[str, Any]) -> bool:
    """The prompts' own last line, which may have no line end, is not."""
    kept = dict(itertools.takewhile(lambda field: field[0] not in (*_ADDED, "error"), own.items()))
    start = _encoded(kept | {"": 0}).removesuffix(b'"": 0}\n')
    return start.startswith(written) or written.startswith(start)
