"""Which sequences a run sees, and when."""

import json
from collections import Counter

import numpy as np
import pytest
import support
from support import assert_same_tensors, corpus_of, events, final_tensors, flags, logged, sequences_of, write_jsonl

import jtrain
from jtrain.data.batches import EachOnce, EpochBatches, Mixture, StepShape
from jtrain.data.corpus import split_for_validation
from jtrain.data.packing import NO_TARGET, pack_in_order, pack_tightly
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.main import main

BYTES = byte_tokenizer()


@pytest.mark.parametrize("seed", range(60))
def test_each_target_is_trained_once_an_epoch(seed, tmp_path):
    """At a random step, the run goes on with another batch size and other devices, read by as many processes."""
    random = np.random.default_rng(seed)
    documents = np.split(
        np.arange(400), np.sort(random.choice(np.arange(2, 399, 2), random.integers(40), replace=False))
    )
    path = write_jsonl(tmp_path / "data.jsonl", [{"input_ids": ids.tolist()} for ids in documents])
    rows = sequences_of(
        corpus_of(path, BYTES, vocab_size=400),
        int(random.integers(2, 40)),
        (None, pack_in_order, pack_tightly)[seed % 3],
    )
    cursor, seen = 0, {1: [], 2: []}
    for is_resumed in (False, True):
        batch_size, accumulation, devices = random.integers(1, 6, 3).tolist()
        shapes = [StepShape(batch_size, accumulation, devices, range(own, own + 1)) for own in range(devices)]
        feeds = [EpochBatches(rows, EachOnce(len(rows), seed), shape) for shape in shapes]
        left = feeds[0].steps_until(2, cursor)
        for _ in range(left if is_resumed else random.integers(left)):
            for step in [feed.at(cursor) for feed in feeds]:
                is_target = step.batch.targets != NO_TARGET
                np.testing.assert_array_equal(step.batch.targets[is_target], step.batch.tokens[is_target] + 1)
                seen[step.epoch] += step.batch.targets[is_target].tolist()
            cursor = step.next_cursor
    assert sorted(seen[1]) == sorted(seen[2]) == [token for ids in documents for token in ids[1:]]
    assert seen[1] != seen[2]


def test_a_mixture_keeps_its_shares_and_repeats_no_row_early():
    rows = np.concatenate([Mixture([10, 90], [3, 1], seed=0).sequences(epoch) for epoch in range(5)])
    assert ((rows < 10).reshape(-1, 4).sum(1) == 3).all()
    assert sorted(rows[rows >= 10][:90]) == list(range(10, 100))
    assert all(sorted(one_pass) == list(range(10)) for one_pass in rows[rows < 10][:370].reshape(-1, 10))


def test_the_split_follows_the_record_not_its_place_or_tokenizer(tmp_path):
    def held_out(numbers, tokenizer):
        path = write_jsonl(tmp_path / "data.jsonl", [{"prompt": f"q{n}", "completion": "a"} for n in numbers])
        corpus = corpus_of(path, tokenizer)
        train, val = split_for_validation(corpus, 0.1, 64, "")
        assert len(train.starts) + len(val.starts) == len(numbers)
        return {numbers[index] for index in np.searchsorted(np.cumsum(corpus.lengths), val.starts, "right")}

    first, longer = held_out(range(1000), BYTES), held_out(range(1999, -1, -1), byte_tokenizer("none"))
    assert 70 < len(first) < 130 and first == {number for number in longer if number < 1000}


def test_a_book_gives_up_its_end(tmp_path):
    (tmp_path / "book.txt").write_text("x" * 999)
    train, val = split_for_validation(corpus_of(tmp_path / "book.txt", BYTES), 0.1, 64, "")
    assert [(part.starts.tolist(), part.lengths.tolist()) for part in (train, val)] == [([0], [900]), ([899], [101])]


def source(tmp_path, name, count, length):
    """Its length tells it from the others."""
    ids = np.random.default_rng(length).integers(0, 256, (count, length))
    return str(write_jsonl(tmp_path / f"{name}.jsonl", [{"input_ids": row.tolist()} for row in ids]))


def run_whole_and_resumed(make_config, stop_at, transform=None, **changes):
    whole, resumed = make_config("whole", **changes), make_config("resumed", **changes)
    jtrain.fit(whole, transform=transform)
    with jtrain.build(resumed, transform=transform) as trainer:
        next(report for report in trainer.steps() if report.step == stop_at)
        trainer.save()
    jtrain.fit(resumed, transform=transform)
    assert logged(resumed) == logged(whole)
    assert_same_tensors(final_tensors(resumed), final_tensors(whole))
    return whole


@pytest.mark.slow
def test_a_curriculum_switches_the_data_and_resumes(make_config, tmp_path):
    stages = [{"data": source(tmp_path, "a", 6, 10), "until_step": 3}, {"data": source(tmp_path, "b", 8, 32)}]
    config = run_whole_and_resumed(make_config, 4, data__train=None, training__curriculum=stages)
    assert logged(config, "tokens") == [40, 20, 40, 128, 128]
    assert [(event["step"], event["stage"]) for event in events(config, "curriculum_transition")] == [(4, 2)]


@pytest.mark.slow
def test_a_mixture_with_a_split_resumes(make_config, tmp_path):
    parts = [{"data": source(tmp_path, "a", 12, 10), "weight": 3}, {"data": source(tmp_path, "b", 20, 32)}]
    changes = {
        "data__train": None,
        "data__mixture": json.dumps(parts),
        "data__val_fraction": 0.2,
        "training__max_steps": 9,
    }
    config = run_whole_and_resumed(make_config, 2, **changes)
    assert Counter(logged(config, "tokens")).most_common(1)[0][0] == 3 * 10 + 32 and events(config, "eval")


@pytest.mark.slow
def test_a_transform_is_applied_anew_and_a_changed_one_is_noticed(make_config, tmp_path):
    train = write_jsonl(tmp_path / "words.jsonl", [{"word": word} for word in ("keep", "drop", "more")])

    def twice(record):
        return None if record["word"] == "drop" else [{"text": record["word"]}] * 2

    config = run_whole_and_resumed(make_config, 1, twice, data__train=train, training__epochs=2)
    assert logged(config, "tokens") == [20, 20]
    with pytest.raises(jtrain.UserError, match="training data"):
        jtrain.fit(config, transform=lambda record: {"text": record["word"]})


def test_prepare_shows_counts_drops_and_targets(make_config, tmp_path, capsys):
    records = [{"id": 1, "prompt": "[red]\x1b", "completion": "A"}, {"prompt": "x" * 99, "completion": "B"}, {}]
    config = make_config(data__train=write_jsonl(tmp_path / "a.jsonl", records))
    assert main(["prepare", *flags(config)]) == 0
    shown = capsys.readouterr().out
    expected = (
        "prompt and completion (2)",
        "id (1)",
        "no reply (1)",
        "seq_len (1)",
        "1 record, 27 tokens, 2 targets",
        "█",
    )
    assert all(text in shown for text in expected) and "[red]\\x1b<|im_end|>" in shown and "⟦A<|im_end|>⟧" in shown
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "records"),
    [
        pytest.param("gsm8k-train.jsonl", 7473, marks=pytest.mark.slow),
        ("sharegpt-identity.json", 500),
        ("tinyshakespeare.txt", 1),
    ],
)
def test_real_files_need_no_column_names_and_pack_tightly(name, records, capsys):
    model, train = support.shared("models/qwen2.5-0.5b"), support.shared(f"data/{name}")
    assert main(["prepare", f"--config.model.path={model}", f"--config.data.train={train}", "--json"]) == 0
    prepared = json.loads(capsys.readouterr().out)["train"]
    assert prepared["records"] == records and prepared["packing_efficiency"] >= 0.97
