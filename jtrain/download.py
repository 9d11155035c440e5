"""Fetching from the Hugging Face Hub."""

import contextlib
import re
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import tqdm

from jtrain.errors import UserError, first_line

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class NoProgress(tqdm):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})


def download(name: str, revision: str | None, patterns: list[str], subject: str, **options: Any) -> Path:
    """The folder of the repository's files that match. `subject` begins the message if it fails."""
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
    """The paths of a data set's files. None if the Hub does not give them; `download` then says why."""
    with contextlib.suppress(Exception):  # the client passes on the errors of its HTTP library
        return huggingface_hub.list_repo_files(name, revision=revision, repo_type="dataset")
    with contextlib.suppress(Exception):  # newer clients remember the list, for use without a connection
        return [
            file.path for file in huggingface_hub.get_cached_repo_tree(name, revision=revision, repo_type="dataset")
        ]
    return None
