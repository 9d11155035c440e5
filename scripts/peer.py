"""The plain transformers loops that jtrain is timed against."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

Record = dict[str, list[int]]


def make_step(model: Any, *, in_bf16: bool = False) -> Callable[[Sequence[Sequence[Record]]], float]:
    """A step over micro-batches, each padded to its longest row: fused AdamW, clipping, and no recompute."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, device = torch.optim.AdamW(trained, lr=1e-5, fused=True), trained[0].device
    model.train()

    def padded(records: Sequence[Record], field: str, filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(r[field]) for r in records], True, filler).to(device)

    def step(micro_batches: Sequence[Sequence[Record]]) -> float:
        for records in micro_batches:
            # Padding is on the right, where causal attention needs no mask, and so takes its fastest path.
            with torch.autocast(device.type, torch.bfloat16) if in_bf16 else contextlib.nullcontext():
                loss = model(
                    padded(records, "input_ids", 0), labels=padded(records, "labels", -100), use_cache=False
                ).loss
            (loss / len(micro_batches)).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()  # waits for the device

    return step


def random_records(count: int, length: int, vocabulary: int) -> list[Record]:
    rows = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0)).tolist()
    return [{"input_ids": ids, "labels": ids} for ids in rows]


def generate(model: Any, prompts: Sequence[Sequence[int]], most: int, stop_ids: Sequence[int]) -> list[list[int]]:
    """Greedy answers with their stop tokens, in one batch that is padded on the left."""

    def padded(rows: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side="left").to(model.device)

    rows = [torch.tensor(prompt) for prompt in prompts]
    ids, mask = padded(rows), padded([torch.ones_like(row) for row in rows])
    options = {"max_new_tokens": most, "do_sample": False, "eos_token_id": list(stop_ids) or None, "pad_token_id": 0}
    answers = model.generate(input_ids=ids, attention_mask=mask, **options)[:, ids.shape[1] :].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in stop_ids), most)] for row in answers]
