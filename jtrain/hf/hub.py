"""Finding a model's files, in a folder or on the Hugging Face Hub."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from jtrain import messages
from jtrain.data.chat_template import TEMPLATE_FILES
from jtrain.data.tokenizer_config import TOKENIZER_FILES
from jtrain.download import HUB_ID, NoProgress, download
from jtrain.errors import UserError
from jtrain.files import read_json_object
from jtrain.hf.adapter import CONFIG_FILE as ADAPTER_CONFIG

PROCESSOR_FILES = ["preprocessor_config.json", "video_preprocessor_config.json", "processor_config.json"]
"""A multimodal model needs these wherever it is loaded whole."""
_SMALL_FILES = [
    "config.json",
    "generation_config.json",
    ADAPTER_CONFIG,
    *PROCESSOR_FILES,
    *TOKENIZER_FILES,
    *TEMPLATE_FILES,
]
_WEIGHT_FILES = ["model*.safetensors", "model.safetensors.index.json"]


@dataclass(frozen=True)
class ModelSource:
    """A model's files. The weights are fetched last, so that a mistake in the data shows before a long download."""

    name: str
    folder: Path
    commit: str | None
    """Of a Hub model; None for a folder."""

    def fetch_weights(self) -> Path:
        folder = self.folder
        if self.commit is not None and not (folder / "model.safetensors").exists():
            folder = download(self.name, self.commit, _WEIGHT_FILES, f"The weights of {self.name}")
        if (folder / ADAPTER_CONFIG).is_file():
            if not _has_weights(folder):
                raise self._adapter_error()
            messages.warn(f"{self.name} holds an adapter beside its model. Only lora.adapter applies an adapter.")
        return folder

    def require_model(self) -> None:
        """Refuses an adapter, as far as that shows before the weights are fetched."""
        if not (self.folder / ADAPTER_CONFIG).is_file() or _has_weights(self.folder):
            return
        if self.commit is None or not (self.folder / "config.json").is_file():
            raise self._adapter_error()

    def _adapter_error(self) -> UserError:
        base = read_json_object(self.folder / ADAPTER_CONFIG).get("base_model_name_or_path")
        first = f"Run `hf download {shlex.quote(self.name)} --local-dir adapter`. " if self.commit else ""
        its_base = f"its base, {base}" if base else "its base"
        return UserError(
            f"model.path: {self.name} is an adapter, not a model. {first}Set lora.adapter to its folder, and "
            f"model.path to {its_base}."
        )


def find_model(name: str, revision: str | None = None) -> ModelSource:
    """Resolves `model.path`. Of a Hub model, it downloads all but the weights."""
    folder = Path(name).expanduser()
    if folder.name == "model.safetensors" and folder.is_file():
        folder = folder.parent
    if folder.is_dir():
        if revision:
            raise UserError(f"model.revision is for Hub models, and {folder} is a folder. Unset it.")
        return ModelSource(str(folder.absolute()), folder, None)
    if folder.exists():
        raise UserError(f"model.path: {folder} is a file. Give the folder that holds it and its config.json.")
    if not HUB_ID.fullmatch(name):
        raise UserError(f"model.path: there is no folder {name}, and it is not a Hub id such as Qwen/Qwen2.5-0.5B.")
    subject = f"model.path: {name} is not a folder here, and"
    folder = download(name, revision, _SMALL_FILES, subject, tqdm_class=NoProgress)
    return ModelSource(name, folder, folder.name)


def fetch_adapter(name: str) -> Path | None:
    """Downloads the adapter that a Hub id stands for. None if it stands for a model."""
    source = find_model(name)
    if not (source.folder / ADAPTER_CONFIG).is_file() or (source.folder / "config.json").is_file():
        return None
    return download(name, source.commit, ["adapter_model*.safetensors*", "jtrain.json"], f"The adapter {name}")


def _has_weights(folder: Path) -> bool:
    return any(folder.glob("model*.safetensors*"))
