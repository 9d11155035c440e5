"""The FLOPs behind MFU, against a count by hand."""

import json

import pytest
import support

import jtrain
from jtrain.kernels.gpus import Hardware
from jtrain.main import main

PEAK = 1e12

# The tiny Qwen2: 2 layers, hidden size 64, 4 query heads and 2 KV heads of 16, an MLP of 128, a vocabulary of 272.
# Its step has three records, of 20, 9 and 5 tokens, packed into two sequences of 32. A multiply-add is 2 FLOPs.
RECORDS = [
    {"input_ids": [1] * length, "labels": [-100] * (length - targets) + [1] * targets}
    for length, targets in ((20, 7), (9, 8), (5, 1))
]
TOKENS, TARGETS = 34, 16
PAIRS = 210 + 45 + 15  # a token attends to itself, and to those before it in its own record
PROJECTIONS = 2 * TOKENS * 2 * (64 * 64 + 64 * 32 + 64 * 32 + 64 * 64 + 3 * 64 * 128)  # layers * (q, k, v, o, MLP)
HEAD = 2 * TARGETS * 64 * 272
ATTENTION = 2 * PAIRS * 2 * 4 * (16 + 16)  # layers * heads * (scores, values)

# The backward pass repeats a product for each of its operands, but not for a frozen weight. Adapters do not count.
FULL = 3 * (PROJECTIONS + HEAD) + 3 * ATTENTION
LORA = 2 * (PROJECTIONS + HEAD) + 3 * ATTENTION


@pytest.fixture
def one_step(make_config, tmp_path, monkeypatch):
    monkeypatch.setattr(Hardware, "peak_flops", PEAK)  # a CPU has none, and so no MFU
    train = support.write_jsonl(tmp_path / "train.jsonl", RECORDS)
    return lambda **changes: make_config(data__train=train, data__packing=True, data__batch_size=2, **changes)


@pytest.mark.parametrize(
    ("changes", "devices", "flops"), [({}, 1, FULL), ({"lora__rank": 4}, 2, LORA)], ids=["full", "lora on two devices"]
)
def test_a_step_reports_its_flops_over_the_peak_of_all_devices(changes, devices, flops, one_step, use_devices):
    use_devices(devices)
    with jtrain.build(one_step(**changes)) as trainer:
        (report,) = trainer.steps()
    assert (report.tokens, report.targets) == (TOKENS, TARGETS)
    seconds = TOKENS / report.tok_s
    assert report.mfu * devices * PEAK * seconds == pytest.approx(flops, rel=1e-9)


def test_bench_reports_the_same(one_step, capsys):
    assert main(["bench", *support.flags(one_step()), "--steps=2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    seconds = TOKENS / result["tokens_per_second"]
    assert result["mfu"] * PEAK * seconds == pytest.approx(FULL, rel=1e-9)
