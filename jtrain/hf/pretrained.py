"""A pretrained model's tensors, checked against its config and read one at a time."""

import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from jtrain import messages
from jtrain.errors import UserError
from jtrain.hf import bitsandbytes
from jtrain.hf.tensors import FLOAT_TYPES, TensorFiles
from jtrain.hf.weights import TABLES, file_shapes
from jtrain.kernels.nf4.format import Nf4, dequantise, quantise, quantise_scales
from jtrain.nn.names import Weights, is_projection, is_stacked

_REMEDY = "Check that config.json, model.config and model.architecture belong to these weights."


class Pretrained:
    def __init__(
        self, folder: Path, shapes: Weights, own_rows: Collection[int], new_tokens: Mapping[int, Sequence[int]]
    ) -> None:
        """The files' tables may stop short of `own_rows`. `new_tokens` gives the pieces that each was made of."""
        self.files, self._new_tokens = TensorFiles(folder, expects_finite=True), new_tokens
        self._shapes = file_shapes(shapes)
        for name, shape in self._shapes.items():
            table = self.files.entries.get(name) if name in TABLES else None
            grows = table and set(range(table.shape[0], shape[0])) <= set(own_rows) and table.shape[0] < shape[0]
            self._check_tensor(name, (table.shape[0], shape[1]) if table and grows else shape)
        self._check_unused(layers=next(array.shape[0] for name, array in shapes.items() if is_stacked(name)))
        self.dtype = FLOAT_TYPES[self.files.entries[TABLES[0]].dtype]

    def read(self, name: str) -> np.ndarray:
        if bitsandbytes.is_quantised(self.files, name):
            return np.asarray(dequantise(bitsandbytes.read_nf4(self.files, name)))
        tensor = self.files.read(name)
        if name in TABLES and (self._new_tokens or tensor.shape != self._shapes[name]):
            tensor = np.pad(tensor, ((0, self._shapes[name][0] - len(tensor)), (0, 0)))
            for token, pieces in self._new_tokens.items():
                tensor[token] = tensor[list(pieces)].astype(np.float32).mean(0)
        return tensor

    def read_nf4(self, name: str, double: bool) -> Nf4:
        if not bitsandbytes.is_quantised(self.files, name):
            return quantise(self.files.read(name), double)
        stored = bitsandbytes.read_nf4(self.files, name)
        if stored.is_double == double:
            return stored
        return quantise_scales(stored) if double else Nf4(stored.codes, stored.block_scales())

    def dense_projections(self) -> list[str]:
        return [
            name for name in self._shapes if is_projection(name) and not bitsandbytes.is_quantised(self.files, name)
        ]

    def _check_tensor(self, name: str, shape: tuple[int, ...]) -> None:
        entry = self.files.entries.get(name)
        if entry is None:
            raise UserError(f"{self.files.folder} has no tensor {name}. {_REMEDY}")
        if bitsandbytes.is_quantised(self.files, name):
            entry = entry._replace(shape=bitsandbytes.read_state(self.files, name)["shape"])
        elif entry.dtype not in FLOAT_TYPES:
            raise UserError(f"{entry.file}: {name} has type {entry.dtype}. Use the model's 16-bit release.")
        if entry.shape != shape:
            raise UserError(f"{entry.file}: {name} has shape {entry.shape}, but the config needs {shape}. {_REMEDY}")

    def _check_unused(self, layers: int) -> None:
        files, ignored = self.files, ("rotary_emb.inv_freq", *bitsandbytes.SIDE_TENSORS)
        unused = {name for name in files.entries if name not in self._shapes and not name.endswith(ignored)}
        if TABLES[1] in unused:
            if not np.array_equal(files.read(TABLES[0]), files.read(TABLES[1])):
                raise UserError(
                    f"{files.folder}: the config ties the head to the embedding, but the files hold a different head. "
                    "Set model.architecture.tie_word_embeddings=false."
                )
            unused.remove(TABLES[1])
        beyond = {name for name in unused if (m := re.match(r"model\.layers\.(\d+)\.", name)) and int(m[1]) >= layers}
        if strays := unused - beyond:
            raise UserError(f"{files.folder} has a tensor {min(strays)} that the model has no place for. {_REMEDY}")
        if beyond:
            messages.warn(f"{files.folder} has more than the config's {layers} layers. The rest are left out.")
