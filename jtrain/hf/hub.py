"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import re
from dataclasses import dataclass
from pathlib import Path

from jtrain.data.templates import TEMPLATE_FILES
from jtrain.download import NoProgress, download
from jtrain.errors import UserError

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *TEMPLATE_FILES,
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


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
        return download(self.name, self.commit, _WEIGHT_FILES, f"The weights of {self.name}")


def find_model(name: str, revision: str | None = None) -> ModelSource:
    folder = Path(name).expanduser()
    if folder.name == "model.safetensors" and folder.is_file():
        folder = folder.parent
    if folder.is_dir():
        if revision:
            raise UserError(f"model.revision is for Hub models, and {folder} is a folder. Unset it.")
        return ModelSource(str(folder.absolute()), folder, None)
    if folder.exists():
        raise UserError(f"model.path: {folder} is a file. Give the folder that holds it and its config.json.")
    if not _HUB_ID.fullmatch(name):
        raise UserError(f"model.path: there is no folder {name}, and it is not a Hub id such as Qwen/Qwen2.5-0.5B.")
    folder = download(
        name, revision, _SMALL_FILES, f"model.path: {name} is not a folder here, and", tqdm_class=NoProgress
    )
    return ModelSource(name, folder, folder.name)
