"""Fine-tunes SmolLM2 on GSM8K twice on the CPU, in fp32 and on the path that a GPU takes, and compares the losses.

That path is bf16 with the layers unrolled, the weights cast once a step, and attention, cross-entropy and the norm's
gradient in Pallas, here interpreted. The settings are `qwen05b`'s, on shorter rows.
"""

import argparse
import dataclasses
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jtrain
from jtrain.memory.policy import MemoryPolicy
from jtrain.models.remat import Remat

LIMIT = 0.05
_STEPS = 20


def train(arguments: argparse.Namespace, precision: str, backend: str) -> list[float]:
    """Each step's loss."""
    with tempfile.TemporaryDirectory() as folder:
        config = jtrain.load_config("qwen05b")
        config.model.path = "HuggingFaceTB/SmolLM2-135M-Instruct"
        config.data.update(train=str(arguments.train), input_column="question", output_column="answer")
        config.data.update(batch_size=1, seq_len=512)
        config.optimizer.lr = arguments.lr or config.optimizer.lr
        config.lora.rank = arguments.rank
        config.kernels.update(attention=backend, fused=backend)
        config.memory.remat = "none"
        config.training.update(max_steps=_STEPS, gradient_accumulation=2, mixed_precision=precision, output_dir=folder)
        with jtrain.build(config) as trainer:
            return [report.loss for report in trainer.steps()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train", type=Path, help="train.jsonl of openai/grade-school-math")
    parser.add_argument("--lr", type=float, help="default: the config's")
    parser.add_argument("--rank", type=int, default=0, help="of LoRA; default: a full fine-tune")
    arguments, usual = parser.parse_args(), MemoryPolicy.remat.func

    def unrolled(policy: MemoryPolicy) -> Remat:  # no key asks for it: only a long run on a GPU gets it
        return dataclasses.replace(usual(policy), unroll=True)

    plain = train(arguments, "fp32", "xla")
    with mock.patch.object(MemoryPolicy, "remat", property(unrolled)):
        tuned = train(arguments, "bf16", "pallas")
    print("step    fp32   tuned")
    for step, (one, other) in enumerate(zip(plain, tuned, strict=True), 1):
        print(f"{step:4} {one:7.4f} {other:7.4f}")
    gaps = [abs(one - other) for one, other in zip(plain, tuned, strict=True)]
    print(f"The largest difference is {max(gaps):.4f} (limit {LIMIT}).")
    sys.exit(not all(gap <= LIMIT for gap in gaps))


if __name__ == "__main__":
    main()
