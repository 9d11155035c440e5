"""The part of `gpu_check.py` that trains a few steps of DPO and of GRPO, whose attention shares prompts."""

import itertools
import math
import statistics

import jax

import jtrain
from gpu_parts.part import GIB, Results, Setup, generation_work, require

_STEPS = 6


def low_ids(completion_ids: list[list[int]]) -> list[float]:
    return [statistics.fmean(token < 128 for token in ids) for ids in completion_ids]


def objective(setup: Setup, name: str) -> Results:
    sizes, prompts, new_tokens = generation_work(setup.small)
    config = jtrain.default_config()
    config.model.init, config.data.tokenizer, config.objective.name = "random", "jtrain:bytes", name
    config.model.architecture.update({key.replace("key_value", "kv"): size for key, size in sizes.items()})
    config.data.update(batch_size=4, seq_len=len(prompts[0]) + 8 * new_tokens)
    # One more step than is taken, so that no model is exported.
    config.training.update(output_dir=str(setup.folder / "run"), max_steps=_STEPS + 1, lr_scheduler="constant")
    config.generation.max_new_tokens, config.optimizer.lr = new_tokens, 1e-5
    ids = [[token % 256 for token in prompt] for prompt in prompts]
    records = [{"input_ids": own} for own in ids]
    if name == "dpo":
        records = [{"prompt_ids": own, "chosen_ids": [1] * new_tokens, "rejected_ids": [2] * new_tokens} for own in ids]
    with jtrain.build(config, train=records, rewards=[low_ids] if name == "grpo" else []) as trainer:
        reports = list(itertools.islice(trainer.steps(), _STEPS))
    require(not any(report.skipped or not report.grad_norm for report in reports[:2]), "A step had no gradient.")
    if name == "dpo":
        yield "first loss, less ln 2", reports[0].loss - math.log(2)
        require(reports[-1].loss < reports[0].loss, "The loss did not fall.")
    else:
        yield "reward, first and last", f"{reports[0].scalars['reward']:.3f}, {reports[-1].scalars['reward']:.3f}"
    yield "tokens/s, median", statistics.median(report.tok_s for report in reports[1:])
    memory = jax.local_devices()[0].memory_stats()
    if memory:
        yield "peak device memory, GiB", memory["peak_bytes_in_use"] / GIB
