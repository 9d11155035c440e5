"""LoRA on SmolLM2 with a slice of GSM8K: a check, on real weights and data, that training learns as it should."""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path

import jtrain

LIMIT = 0.86


def first_lines(source: Path, count: int, destination: Path) -> str:
    with source.open(encoding="utf-8") as lines:
        destination.write_text("".join(itertools.islice(lines, count)), encoding="utf-8")
    return str(destination)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="train.jsonl of openai/grade-school-math")
    parser.add_argument("test", type=Path, help="its test.jsonl")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = jtrain.default_config()
        config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config.data.train = first_lines(arguments.train, 160, Path(folder, "train.jsonl"))
        config.data.val = first_lines(arguments.test, 32, Path(folder, "val.jsonl"))
        config.data.update(input_column="question", output_column="answer", batch_size=8, packing=False)
        config.lora.update(rank=16, alpha=32)
        config.optimizer.lr = 5e-4
        config.training.update(lr_scheduler="constant", output_dir=str(Path(folder, "run")))
        result = jtrain.fit(config)
    print(f"Test loss: {result.initial_val_loss:.4f} before, {result.val_loss:.4f} after (limit {LIMIT}).")
    sys.exit(not result.val_loss <= LIMIT)


if __name__ == "__main__":
    main()
