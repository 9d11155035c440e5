"""What `export` is asked to write. It is checked before JAX is imported."""

import importlib.util
from dataclasses import dataclass

from jtrain.errors import UserError, how_to_install

FORMATS = ("hf", "gguf")
HF_TYPES = ("float32", "bfloat16", "float16")
GGUF_TYPES = {None: "f16", "float16": "f16", "f16": "f16", "q8_0": "q8_0"}


@dataclass(frozen=True)
class ExportOptions:
    format: str = "hf"
    merge: bool = False
    dtype: str | None = None
    original_base: bool = False

    def __post_init__(self) -> None:
        if self.format not in FORMATS:
            raise UserError(f"The format cannot be {self.format!r}. Choose from: {', '.join(FORMATS)}.")
        if self.dtype not in (GGUF_TYPES if self.is_gguf else (None, *HF_TYPES)):
            choices = "f16 or q8_0" if self.is_gguf else ", ".join(HF_TYPES)
            raise UserError(f"--format={self.format} takes --dtype={choices}.")
        if self.is_gguf and importlib.util.find_spec("gguf") is None:
            raise UserError(f"--format=gguf needs the extra gguf. {how_to_install('gguf')}")
        if self.original_base and not (self.merge or self.is_gguf):
            raise UserError("--original-base is for a merge. Add --merge, or leave it out.")

    @property
    def is_gguf(self) -> bool:
        return self.format == "gguf"
