"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from jtrain.errors import UserError, first_line

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


class _NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


@dataclass(frozen=True)
class ModelSource:
    """Weights are fetched last, so that a mistake in the data shows before a long download."""

    name: str
    folder: Path
    commit: str | None
    """Of a Hub model; None for a folder."""

    def fetch_weights(self) -> Path:
        if self.commit is None or (self.folder / "model.safetensors").exists():
            return self.folder
        return _download(self.name, self.commit, _WEIGHT_FILES)


def find_model(name: str, revision: str | None = None) -> ModelSource:
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise UserError(f"model.revision is for Hub models, and {folder} is a folder. Unset it.")
        return ModelSource(str(folder.absolute()), folder, None)
    if folder.exists():
        raise UserError(f"model.path: {folder} is a file. Give the folder that holds it and its config.json.")
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"model.path: there is no folder {name}, and it is not a Hub id such as Qwen/Qwen2.5-0.5B.")
    folder = _download(name, revision, _SMALL_FILES, tqdm_class=_NoProgress)
    return ModelSource(name, folder, folder.name)


def _download(name: str, revision: str | None, patterns: list[str], **options: Any) -> Path:
    try:
        return Path(str(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, **options)))
    except hub_errors.GatedRepoError:
        remedy = "It is gated: accept its terms on the Hub, then run `hf auth login`."
    except hub_errors.RevisionNotFoundError:
        remedy = f"It has no revision {revision}: check model.revision."
    except hub_errors.RepositoryNotFoundError:
        remedy = "Check the spelling; for a private model, run `hf auth login`."
    except Exception as error:  # the client passes on the errors of its HTTP and transfer libraries
        cause = first_line(error.__cause__ or error)
        remedy = f"Check the connection, or download the model elsewhere and give its folder.\nCause: {cause}"
    raise UserError(f"model.path: {name} is not a folder here, and cannot be fetched from the Hub. {remedy}")
