"""Whether DPO, GRPO and distillation teach SmolLM2-135M what they should, with LoRA on a CPU. Needs the extra `peers`.

Finished runs in the folder are not repeated. The exit status is 1 if a check fails.
"""

import argparse
import json
import random
import statistics
import sys
from pathlib import Path
from typing import Any

import transformers
import trl_peer
from ml_collections import ConfigDict
from trl_peer import MODEL, RANK

import jtrain

SAMPLE = Path(jtrain.__file__).with_name("data") / "sample"
THINGS = [
    *("apples", "bicycles", "candles", "drums", "engines", "forests", "gardens", "harbours", "islands", "jackets"),
    *("kites", "lemons", "mirrors", "novels", "oranges", "pianos", "quilts", "rivers", "songs", "trains"),
    *("umbrellas", "villages", "windows", "yachts", "bridges", "castles", "deserts", "eagles"),
]
SYSTEM, NEW_TOKENS, PROMPTS_PER_STEP, GRPO_STEPS, GRPO_RATE, DRAWS = "Answer briefly.", 16, 2, 30, 2e-4, 4
STUDENT_LAYERS = (0, 1, 2, 3, 4, 5, 12, 18, 24, 27, 28, 29)


def lora_config(folder: Path, lr: float) -> ConfigDict:
    config = jtrain.default_config()
    config.model.path, config.lora.rank, config.optimizer.lr = MODEL, RANK, lr
    config.training.update(output_dir=str(folder), lr_scheduler="constant")
    return config


def read_sample(name: str) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (SAMPLE / name).read_text(encoding="utf-8").splitlines()]


def check_dpo(folder: Path) -> bool:
    """The rule is to prefer the thing that is named first, so a reply alone says nothing. Held-out things are new."""
    rng = random.Random(0)

    def pairs(things: list[str], count: int) -> list[dict[str, str]]:
        return [
            {"prompt": f"Which do you like, {a} or {b}?", "chosen": f"I like {a}.", "rejected": f"I like {b}."}
            for a, b in rng.sample([(a, b) for a in things for b in things if a != b], count)
        ]

    config = lora_config(folder, lr=5e-4)
    config.objective.name = "dpo"
    config.data.update(system=SYSTEM, batch_size=1, seq_len=384)
    jtrain.fit(config, train=pairs(THINGS[:18], 300), val=pairs(THINGS[18:], 90))
    accuracy = jtrain.load(folder).evaluate().scalars["rewards/accuracies"]
    print(f"DPO: held-out preference accuracy {accuracy:.1%}")
    return accuracy >= 0.9


def held_out_reward(source: str | Path) -> float:
    """By the same sampler and the same draws, whichever trainer made the adapter."""
    model = jtrain.load(source, overrides={"data.system": SYSTEM})
    records = read_sample("prompts/val.jsonl") * DRAWS
    result = model.evaluate(records, ["final_number"], temperature=1.0, max_new_tokens=NEW_TOKENS, seed=0)
    return result.metrics["final_number"]["mean"]


def train_our_grpo(folder: Path, seed: int) -> Path:
    config = lora_config(folder, GRPO_RATE)
    config.objective.update(name="grpo", rewards=["final_number"], prompts_per_step=PROMPTS_PER_STEP)
    config.data.update(system=SYSTEM, batch_size=1, seq_len=192)
    config.generation.max_new_tokens = NEW_TOKENS
    config.training.update(max_steps=GRPO_STEPS, seed=seed)
    return jtrain.fit(config, train=read_sample("prompts/train.jsonl")).output_dir / "final"


def train_trl_grpo(folder: Path, seed: int) -> Path:
    if not (folder / "adapter_config.json").exists():
        records = [
            {"prompt": [{"role": "system", "content": SYSTEM}, {"role": "user", "content": row["question"]}], **row}
            for row in read_sample("prompts/train.jsonl")
        ]
        sizes = {"per_device_train_batch_size": 8 * PROMPTS_PER_STEP, "max_completion_length": NEW_TOKENS}
        options = sizes | {"max_steps": GRPO_STEPS, "learning_rate": GRPO_RATE, "seed": seed}
        trainer = trl_peer.grpo_trainer(records, folder, trl_peer.final_number, **options)
        trainer.train()
        trainer.model.save_pretrained(folder)
    return folder


def check_grpo(folder: Path) -> bool:
    before, gains = held_out_reward(MODEL), {}
    for name, train in (("jtrain", train_our_grpo), ("TRL", train_trl_grpo)):
        gains[name] = [held_out_reward(train(folder / f"{name}-{seed}", seed)) - before for seed in range(3)]
    for name, each in gains.items():
        listed = ", ".join(f"{gain:+.3f}" for gain in each)
        print(f"GRPO by {name}: held-out reward {before:.3f}, gain {statistics.mean(each):+.3f} ({listed})")
    return statistics.mean(gains["jtrain"]) >= min(gains["TRL"])


def write_student(folder: Path) -> None:
    """The teacher with most of its layers cut out."""
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL)
    for layer in sorted(set(range(len(model.model.layers))) - set(STUDENT_LAYERS), reverse=True):
        del model.model.layers[layer]
    model.config.num_hidden_layers = len(STUDENT_LAYERS)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def check_distill(folder: Path) -> bool:
    """Both students see the same conversations for the same steps."""
    if not (folder / "student").exists():
        write_student(folder / "student")
    divergence, distilling = {}, {"objective.name": "distill", "objective.teacher": MODEL}
    for name in ("sft", "distill"):
        config = lora_config(folder / name, lr=1e-3)
        config.model.path = str(folder / "student")
        config.data.update(train="jtrain:sample", batch_size=1, seq_len=512)
        config.objective.update(name=name, teacher=MODEL if name == "distill" else None)
        before = jtrain.fit(config).initial_val_loss
        divergence[name] = jtrain.load(folder / name, overrides=distilling).evaluate().loss
    after = ", ".join(f"{value:.3f} after {name}" for name, value in divergence.items())
    print(f"Held-out KL(teacher || student): {before:.3f} before, {after}")
    return divergence["distill"] < divergence["sft"]


def main() -> None:
    checks = {"dpo": check_dpo, "grpo": check_grpo, "distill": check_distill}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the runs")
    parser.add_argument("--only", choices=checks)
    arguments = parser.parse_args()
    passed = [check(arguments.folder / name) for name, check in checks.items() if arguments.only in (None, name)]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
