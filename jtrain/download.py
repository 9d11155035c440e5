"""Downloading files of models and data sets from the Hugging Face Hub."""

import contextlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import filter_repo_objects, tqdm

from jtrain.errors import UserError, first_line
from jtrain.files import input_digest

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")

_SHA256 = re.compile(r"[0-9a-f]{64}")


class NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(name: str, revision: str | None, patterns: list[str], subject: str, **options: Any) -> Path:
    """Downloads a repository's matching files and returns their folder. `subject` begins the message of a failure."""
    folder = _fetch(name, revision, patterns, subject, options)
    present = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    for file in filter_repo_objects(present, allow_patterns=patterns):
        # The Hub's cache stores a large file under its SHA-256, and never checks it again.
        path = folder / file
        stored_as = path.readlink().name if path.is_symlink() else ""
        if _SHA256.fullmatch(stored_as) and input_digest(path) != stored_as:
            raise UserError(
                f"The downloaded {file} of {name} is damaged. Delete {path.resolve()}, and run the same command."
            )
    return folder


def _fetch(name: str, revision: str | None, patterns: list[str], subject: str, options: dict[str, Any]) -> Path:
    try:
        return Path(str(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns, **options)))
    except hub_errors.GatedRepoError:
        remedy = "It is gated: accept its terms on the Hub, then run `hf auth login`."
    except hub_errors.RevisionNotFoundError:
        remedy = f"It has no revision {revision}."
    except hub_errors.RepositoryNotFoundError:
        remedy = "Check the spelling; if it is private, run `hf auth login`."
    except Exception as error:  # the client passes on the errors of its HTTP and transfer libraries
        cause = first_line(error.__cause__ or error)
        remedy = f"Check the connection, or download it elsewhere and give its folder.\nCause: {cause}"
    raise UserError(f"{subject} cannot be fetched from the Hub. {remedy}")


def list_dataset(name: str, revision: str | None) -> list[str] | None:
    """Returns the paths of a data set's files, or None if the Hub does not give them; `download` then says why."""
    with contextlib.suppress(Exception):  # the client passes on the errors of its HTTP library
        return huggingface_hub.list_repo_files(name, revision=revision, repo_type="dataset")
    with contextlib.suppress(Exception):  # newer clients remember the list, for use without a connection
        files = huggingface_hub.get_cached_repo_tree(name, revision=revision, repo_type="dataset")
        return [file.path for file in files]
    return None
