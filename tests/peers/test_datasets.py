"""Folders give the records that the `datasets` library gives."""

import json

import datasets
import pytest
import yaml

from jtrain.data.readers.formats import Reader
from jtrain.data.sources import find_files
from jtrain.errors import UserError


def shards(*splits):
    return " ".join(f"data/{split}-0000{number}-of-00002.jsonl" for split in splits for number in range(2))


SUBSETS = "a/train.jsonl a/test.jsonl b/train.jsonl b/dev.jsonl b/deep/more.jsonl"
A, B = ({"config_name": name, "data_dir": name} for name in "ab")
LAYOUTS = {
    "no splits": ("a.jsonl contest.jsonl pretrain/latest.jsonl", None),
    "train alone": ("train.jsonl other.jsonl", None),
    "long keywords": ("training_set.jsonl validation_set.jsonl testing.jsonl", None),
    "separators": ("my.train.jsonl x-train_2.jsonl 3train4.jsonl my-eval.jsonl my_test.jsonl", None),
    "two validation files": ("train.jsonl dev.jsonl valid.jsonl test.jsonl", None),
    "folders": ("x/train/a.jsonl x/training-2/b.jsonl x/my_val/a.jsonl loose.jsonl", None),
    "folders before files": ("train/test.jsonl test/train.jsonl train.jsonl", None),
    "languages": ("en/train.jsonl en/test.jsonl fr/train.jsonl fr/test.jsonl", None),
    "shards": (shards("train", "test", "train_extra", "random") + " old/train.jsonl", None),
    "ignored": ("a.jsonl .b.jsonl .c/d.jsonl __cache__/e.jsonl config.json dataset_info.json", None),
    "marked default": (SUBSETS, [A, B | {"default": True}]),
    "named default": (SUBSETS, [A | {"config_name": "default"}, B]),
    "one subset": (SUBSETS, [B]),
    "patterns": (SUBSETS, [{"config_name": "x", "data_files": [{"split": "train", "path": ["a/*", "b/*/*"]}]}]),
    "patterns in a folder": (
        SUBSETS,
        [
            A,
            B
            | {
                "default": True,
                "data_files": [{"split": "train", "path": "deep/*"}, {"split": "test", "path": "**/d[e]v.*"}],
            },
        ],
    ),
    "no default": (SUBSETS, [A, B]),
}


def ours(folder, split):
    return [record.content for path in find_files(str(folder), split, "data") for record in Reader(path, None)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_folder_is_split_as_datasets_splits_it(layout, tmp_path):
    (names, configs), folder = LAYOUTS[layout], tmp_path / "set"
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"text": name}) + "\n")
    if configs:
        (folder / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': configs})}---\n")
    if layout == "no default":
        with pytest.raises(ValueError, match="Config name is missing"):
            datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
        with pytest.raises(UserError, match="no single default"):
            ours(folder, "train")
        return
    theirs = datasets.load_dataset(str(folder), cache_dir=tmp_path / "cache")
    for split, expected in (("train", theirs["train"]), ("val", theirs.get("validation") or theirs.get("test"))):
        if expected:
            assert sorted(record["text"] for record in ours(folder, split)) == sorted(expected["text"])


def test_saved_data_sets_are_read_as_they_are_loaded(tmp_path):
    chats = [{"messages": [{"role": "user", "content": f"Stop {number}?"}]} for number in range(30)]
    parts = datasets.Dataset.from_list(chats).train_test_split(6, seed=0)
    parts.save_to_disk(tmp_path / "dict", num_shards={"train": 3, "test": 1})
    loaded = datasets.load_from_disk(tmp_path / "dict")
    loaded.map(lambda record: {"extra": 1})  # leaves cache files beside the shards
    assert list((tmp_path / "dict/train").glob("cache-*.arrow"))
    assert ours(tmp_path / "dict", "train") == ours(tmp_path / "dict/train", "train") == loaded["train"].to_list()
    assert ours(tmp_path / "dict", "val") == loaded["test"].to_list()


def test_columns_of_mixed_shapes_are_read_as_they_were_written(tmp_path):
    records = [{"tools": [{"name": "a", "limit": 1}, {"name": "b", "limit": "none", "unit": None}]}]
    mixed = datasets.Dataset.from_list(records, datasets.Features({"tools": datasets.List(datasets.Json())}))
    mixed.save_to_disk(tmp_path / "saved")
    mixed.to_parquet(tmp_path / "a.parquet")
    assert ours(tmp_path / "saved", "train") == ours(tmp_path / "a.parquet", "train") == records
