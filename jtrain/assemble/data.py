"""The rows that a config names."""

from pathlib import Path

from jtrain import messages
from jtrain.assemble.model import ModelFiles
from jtrain.assemble.program import require_positions
from jtrain.config.schema import SAMPLE_DATA, Settings
from jtrain.data.corpus import load_corpus
from jtrain.data.examples import Columns
from jtrain.data.packing import pack_in_order, pack_tightly
from jtrain.data.rows import Packer, Rows
from jtrain.errors import UserError

_SAMPLE_FOLDER = Path(__file__).parents[1] / "data" / "sample"


def training_rows(settings: Settings, model: ModelFiles) -> Rows:
    if not settings.data.train:
        raise UserError(f"Set data.train to a JSON Lines or text file, or to {SAMPLE_DATA} for the built-in sample.")
    pack = None if not settings.data.packing else pack_tightly if settings.training.shuffle else pack_in_order
    rows = _rows("train", settings.data.train, settings, model, pack)
    if rows.corpus.is_chat and not model.tokenizer.end_of_turn_ids():
        messages.warn("The chat template ends a reply with no special token, so the model will not learn to stop.")
    return rows


def validation_rows(settings: Settings, model: ModelFiles) -> Rows | None:
    name = settings.data.val or (SAMPLE_DATA if settings.data.train == SAMPLE_DATA else None)
    # Always packed: records cannot see each other, so it changes only the time.
    return _rows("val", name, settings, model, pack_tightly) if name else None


def _rows(split: str, name: str, settings: Settings, model: ModelFiles, pack: Packer | None) -> Rows:
    data = settings.data
    require_positions(settings, model.arch)
    path = _SAMPLE_FOLDER / f"{split}.jsonl" if name == SAMPLE_DATA else Path(name).expanduser()
    if not path.is_file():
        problem = "is not a plain file" if path.exists() else "does not exist"
        raise UserError(f"data.{split}: {path} {problem}. Give the path of a JSON Lines or text file.")
    corpus = load_corpus(path, Columns(data.input_column, data.output_column), model.tokenizer, model.arch.vocab_size)
    rows = Rows(corpus, data.seq_len, pack, name)
    if rows.too_long:
        messages.warn(
            f"{name}: dropped {rows.too_long} of {len(corpus.lengths)} records that are longer than data.seq_len "
            f"({data.seq_len}). The longest has {corpus.lengths.max()} tokens."
        )
    if corpus.without_targets:
        messages.warn(f"{name}: dropped {corpus.without_targets} records that are empty or have no assistant turn.")
    return rows
