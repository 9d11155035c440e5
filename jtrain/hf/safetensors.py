"""Reading safetensors files one tensor at a time, and writing them one shard at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from jtrain import messages
from jtrain.errors import TrainingError, UserError, first_line
from jtrain.files import digest, input_digest, read_json_object, write_json

FLOAT_TYPES: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
SHARD_BYTES = 2 << 30
IN_MULTIMODAL = "model.language_model."
"""What a multimodal model's files have for `model.`."""


class _Entry(NamedTuple):
    file: Path
    shape: tuple[int, ...]
    dtype: str
    stored_name: str


class TensorFiles:
    """The tensors of `STEM.safetensors`, or of the shards that its index lists."""

    def __init__(self, folder: Path, stem: str = "model", *, of_language_model: bool = False) -> None:
        """A language model's are expected to be finite, and are listed under the names that they have on their own.

        A user's own model may have infinity in a mask.
        """
        self.folder, self._expects_finite = folder, of_language_model
        self.files = _list_files(folder, stem)
        self._opened: Callable[[Path], Any] | None = None
        self.entries: dict[str, _Entry] = {}
        for path in self.files:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118 (not a dict)
                    header = file.get_slice(name)
                    own_name = name.replace(IN_MULTIMODAL, "model.", 1) if of_language_model else name
                    self.entries[own_name] = _Entry(path, tuple(header.get_shape()), header.get_dtype(), name)

    @contextlib.contextmanager
    def kept_open(self) -> Iterator[Callable[[Path], Any]]:
        """Around many small reads, since each opening parses a whole header. An open file's pages count as memory."""
        if self._opened:
            yield self._opened
            return
        with contextlib.ExitStack() as stack:
            self._opened = functools.cache(lambda path: stack.enter_context(_open(path)))
            stack.callback(setattr, self, "_opened", None)
            yield self._opened

    def read(self, name: str) -> np.ndarray:
        entry = self.entries[name]
        with self.kept_open() as opened:
            tensor = opened(entry.file).get_tensor(entry.stored_name)
        # NF4 codes may be stored under the name of a float type.
        is_codes = f"{name}.absmax" in self.entries
        if self._expects_finite and not is_codes and not is_finite(tensor):
            self._expects_finite = False  # once is enough
            messages.warn(
                f"{self.entries[name].file}: {name} has values that are not finite. The file is damaged, or its "
                "training diverged. Download it again, or use an earlier checkpoint."
            )
        return tensor

    def fingerprint(self) -> str:
        return digest([input_digest(path) for path in self.files])


def is_finite(tensor: np.ndarray) -> bool:
    """Whether all values are finite. It compares the largest bit patterns, since NumPy is slow on 16-bit floats."""
    if tensor.dtype not in FLOAT_TYPES.values():
        return bool(np.isfinite(tensor).all())
    signed, unsigned = f"i{tensor.itemsize}", f"u{tensor.itemsize}"
    plus_infinity, minus_infinity = np.array([np.inf, -np.inf], tensor.dtype).view(unsigned).tolist()
    largest_signed, largest_unsigned = (int(tensor.view(bits).max(initial=0)) for bits in (signed, unsigned))
    return largest_signed < plus_infinity and largest_unsigned < minus_infinity


def require_finite(name: str, tensor: np.ndarray) -> None:
    """Refuses to write a trained tensor that holds an infinity or a NaN."""
    if not is_finite(tensor):
        raise TrainingError(
            f"{name} has values that are not finite, so the model is not written. Its training has diverged: export "
            "with --best, or train again at a lower optimizer.lr."
        )


def write_file(path: Path, tensors: dict[str, np.ndarray]) -> None:
    # safetensors writes a view's memory as it lies, which would scramble a transposed one.
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    try:
        safetensors.numpy.save_file(contiguous, path, metadata={"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(path.parent.stat().st_mode & 0o666)  # it is created for its owner alone


def write_sharded(folder: Path, tensors: Iterable[tuple[str, np.ndarray]], shard_bytes: int = SHARD_BYTES) -> None:
    """Writes `model.safetensors`, or shards and their index. It holds one shard in memory at a time."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = 0

    def flush() -> None:
        write_file(folder / f"{len(shards)}.shard", pending)
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and tensor.nbytes + sum(held.nbytes for held in pending.values()) > shard_bytes:
            flush()
        pending[name] = tensor
        total += tensor.nbytes
    flush()
    if len(shards) == 1:
        (folder / "0.shard").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards):
        path = (folder / f"{number}.shard").rename(folder / f"model-{number + 1:05}-of-{len(shards):05}.safetensors")
        weight_map |= dict.fromkeys(names, path.name)
    write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": weight_map})


def _list_files(folder: Path, stem: str) -> list[Path]:
    single, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if single.exists():
        return [single]
    if not index.exists():
        raise UserError(
            f"{folder} has neither {single.name} nor {index.name}. Download the weights, or convert them with "
            "transformers' save_pretrained. To train from scratch, set model.init=random."
        )
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise UserError(f"{index} has no weight_map. Download it again.")
    return [folder / name for name in sorted({str(name) for name in shards.values()})]


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "np")
    except (OSError, safetensors.SafetensorError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}. Download or copy it again.") from None
