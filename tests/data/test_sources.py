"""Which files a folder, a pattern or a Hub path stands for."""

import fnmatch
import hashlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading

import pytest
import support
import yaml

from jtrain.config.keys import to_settings
from jtrain.data import dataset_folders
from jtrain.data.sources import find_files
from jtrain.errors import UserError
from jtrain.jobs.tabular import tabular_task


def card(*configs):
    return f"---\n{yaml.safe_dump({'configs': list(configs)})}---\n# Ferries\n"


def splits(**patterns):
    return [{"split": split, "path": path} for split, path in patterns.items()]


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


class Place:
    """A data set in a folder, or on a mock of the Hub."""

    def __init__(self, folder, source):
        self.folder, self.source, self.files, self.revisions = folder, source, {}, set()

    def add(self, names, texts=None):
        self.files |= dict.fromkeys(names.split(), "") | (texts or {})
        if not self.source.startswith("hf://"):
            write(self.folder, self.files)

    def download(self, name, revision, patterns, subject, repo_type):
        self.revisions.add(revision)
        write(self.folder, {n: x for n, x in self.files.items() if any(fnmatch.fnmatchcase(n, p) for p in patterns)})
        return self.folder

    def find(self, split="train", inside="", **options):
        found = find_files(self.source + inside, split, f"data.{split}", **options)
        assert all(path.is_file() for path in found)
        return " ".join(str(path.relative_to(self.folder)) for path in found)


@pytest.fixture
def local(tmp_path):
    return Place(tmp_path / "set", str(tmp_path / "set"))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    place = Place(tmp_path / "snapshot", "hf://datasets/us/ferries")
    monkeypatch.setattr(dataset_folders, "download", place.download)
    monkeypatch.setattr(dataset_folders, "list_dataset", lambda name, revision: list(place.files))
    return place


@pytest.fixture(params=["local", "hub"])
def place(request):
    return request.getfixturevalue(request.param)


def shard(split, number=0):
    return f"data/{split}-0000{number}-of-00002.parquet"


# The files for training, those for validation (None for an error), and the others.
LAYOUTS = [
    ("training_rows.jsonl", "validation_rows.jsonl", "testing.jsonl"),
    ("train-0.csv.gz train-1.jsonl", "test.jsonl", "README.md notes.txt"),
    ("Train2.JSON", "dev.json val.json", "eval.json"),
    ("chats.jsonl more.jsonl", "myTestSet.jsonl", ""),
    ("train.jsonl", None, "extra.jsonl"),
    ("train/test_tubes.csv", "test/train_times.csv", "train.csv"),
    ("training_data/a.csv", "training_data/test.csv", ""),
    ("train_test_split/train.csv", "train_test_split/test.csv", ""),
    ("quiz_eval_train.json", "quiz_eval_test.json", ""),
    ("de/train.txt en/train.txt", "en/valid.txt", "en/vocabulary.txt"),
    (f"{shard('train')} {shard('train', 1)}", shard("test"), f"{shard('train_extra')} old/train.parquet"),
    (shard("train_sft"), shard("test_sft"), ""),
    (shard("poems"), shard("validation"), ""),
    ("wiki_train.md", "wiki_test.md", "README.md"),
    ("train/a.md", "test/b.md", "index.md"),
    ("a.md b.md", "val/c.md", ""),
]


@pytest.mark.parametrize(("train", "val", "others"), LAYOUTS)
def test_splits_are_told_by_names_and_the_rest_is_said(train, val, others, place, capsys):
    place.add(f"{train} {val or ''} {others}")
    assert place.find() == train
    said = capsys.readouterr().err
    assert all(name in said for name in f"{val or ''} {others}".split())
    if val:
        assert place.find("val") == val
    else:
        with pytest.raises(UserError, match=r"no validation or test split.*data\.val_fraction"):
            place.find("val")


def test_a_folder_with_no_split_names_serves_either_side(place):
    place.add("b/contest.json b.txt latest.csv .hidden.txt __MACOSX/b.txt dataset_info.json LICENSE.txt b/README.md")
    assert place.find() == place.find("val") == "b/contest.json b.txt latest.csv"


def test_held_out_files_train_only_when_named(place):
    place.add("test.jsonl validation/a.jsonl")
    for inside in ("", "/**/*.jsonl"):
        with pytest.raises(UserError, match=r"no training split, only test\.jsonl, validation/a\.jsonl"):
            place.find("train", inside)
    assert place.find("train", "/test.jsonl") == place.find("train", "/test*") == "test.jsonl"
    assert place.find("train", "/validation") == "validation/a.jsonl"


def test_a_pattern_leaves_out_the_other_side(place, capsys):
    place.add("a/extra.jsonl a/test.jsonl a/train.jsonl src/parser.py src/test_parser.py")
    assert place.find("train", "/**/*.jsonl") == "a/extra.jsonl a/train.jsonl"
    assert "of another split: a/test.jsonl" in capsys.readouterr().err
    assert place.find("val", "/a/t*.jsonl") == "a/test.jsonl"
    assert place.find("train", "/src/*.py") == "src/parser.py src/test_parser.py"
    with pytest.raises(UserError, match="does not exist"):
        place.find("train", "/*.jsonl")


def test_the_files_of_data_val_are_left_out_unless_they_are_all(place, capsys):
    place.add("april.jsonl may.jsonl")
    may = find_files(f"{place.source}/may.jsonl", "val", "data.val")
    assert place.find(held_out=may) == place.find("train", "/*.jsonl", held_out=may) == "april.jsonl"
    assert "in data.val: may.jsonl" in capsys.readouterr().err
    assert place.find("train", "/m*", held_out=may) == place.find("train", "/may.jsonl", held_out=may) == "may.jsonl"


def test_regression_leaves_out_its_validation_file(make_config, tmp_path, capsys):
    for name in ("april", "may"):
        support.write_jsonl(tmp_path / f"{name}.jsonl", [{"input": [1, 2], "target": [3]}])
    tabular_task(to_settings(make_config(data__train=tmp_path, data__val=tmp_path / "may.jsonl")))
    assert "reading 1 of the 2 files" in capsys.readouterr().err


def test_pages_do_not_hide_each_other(place, capsys):
    pages = "api/README.md dev/setup.md how-to-train.md intro.md license-server.md train.md unit-testing.md"
    place.add(f"{pages} README.md LICENSE.md logo.png")
    assert place.find() == pages
    said = capsys.readouterr().err
    assert "not data: LICENSE.md, README.md, logo.png" in said and "dev/setup.md, unit-testing.md" in said


def test_links_are_followed_once(local, tmp_path, capsys):
    local.add("guide/a.md .git/objects/b.txt")
    write(tmp_path, {"elsewhere/c.md": "", "beside.md": ""})
    links = {"alias": "guide", "guide/loop": "", "linked": "../elsewhere", "up": "..", "gone": "nowhere"}
    for name, target in links.items():
        (local.folder / name).symlink_to(local.folder / target)
    assert local.find() == "guide/a.md linked/c.md"
    assert ".git/, alias/, gone/, guide/loop/, up/" in capsys.readouterr().err
    assert local.find("train", "/guide/*/guide/*.md") == "guide/loop/guide/a.md"


def test_many_files_left_out_are_counted(local, capsys):
    local.add(" ".join(["a.txt", *(f"{number}.png" for number in range(500))]))
    local.find()
    said = capsys.readouterr().err
    assert "and 490 more (490 .png)" in said and len(said) < 500


BRIEF = {"config_name": "brief", "data_files": splits(train="brief/a*", test=["brief/b*", "c.csv"])}
FULL = {"config_name": "full", "data_dir": "full"}
FLAT = {"config_name": "flat", "data_files": "flat-*.csv"}
SUBSET_FILES = "brief/a.csv brief/b.csv c.csv full/train.csv full/test.csv flat-1.csv flat-test.csv"


@pytest.mark.parametrize(
    ("configs", "train", "val"),
    [
        ([FULL, BRIEF | {"default": True}], "brief/a.csv", "brief/b.csv c.csv"),
        ([BRIEF, FULL | {"config_name": "default"}], "full/train.csv", "full/test.csv"),
        ([FLAT], "flat-1.csv", "flat-test.csv"),
        ([FULL | {"data_files": splits(train="*", validation="test.csv")}], "full/train.csv", "full/test.csv"),
    ],
)
def test_a_card_chooses_the_subset_and_its_splits(configs, train, val, place, capsys):
    place.add(SUBSET_FILES, {"README.md": card(*configs)})
    assert place.find() == train
    said = capsys.readouterr().err
    assert all(name in said for name in SUBSET_FILES.split() if name != train)
    assert place.find("val") == val


def test_several_subsets_and_no_default_get_a_remedy_that_works(place):
    place.add(SUBSET_FILES, {"README.md": card(BRIEF, FULL, FLAT)})
    with pytest.raises(UserError, match="3 subsets, and no single default") as error:
        place.find()
    remedies = dict(re.findall(r"\n  (\w+): (.*)", str(error.value)))
    found = {name: place.find("train", path.removeprefix(place.source)) for name, path in remedies.items()}
    assert found == {"brief": "brief/a.csv", "full": "full/train.csv", "flat": "flat-1.csv"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("---\nconfigs: [\n---\n", "not valid YAML"),
        (card({"config_name": "a", "data_files": [{"path": "a.csv"}]}), "a split and a path"),
        (card({"config_name": "a", "data_files": "gone/*"}), "no data file where its subset a should be"),
    ],
)
def test_a_bad_card_names_its_cause(text, cause, local):
    local.add("a.csv", {"README.md": text})
    with pytest.raises(UserError, match=cause):
        local.find()


def test_a_cards_options_for_reading_are_named(local, capsys):
    local.add("flat-1.csv", {"README.md": card(FLAT | {"skiprows": 2})})
    assert local.find() == "flat-1.csv" and "sets skiprows" in capsys.readouterr().err


def test_a_saved_data_set_is_its_shards_in_order(place):
    state = json.dumps({"_data_files": [{"filename": "z.arrow"}, {"filename": "a.arrow"}]})
    for split in ("train", "test"):
        names = " ".join(f"{split}/{name}" for name in ("a.arrow", "z.arrow", "cache-1.arrow", "dataset_info.json"))
        place.add(names, {f"{split}/state.json": state, "dataset_dict.json": '{"splits": ["train", "test"]}'})
    assert place.find() == place.find("train", "/train") == "train/z.arrow train/a.arrow"
    assert place.find("val") == "test/z.arrow test/a.arrow"
    place.add("", {"train/state.json": state.replace("z.arrow", "lost.arrow")})
    with pytest.raises(UserError, match=r"lists train/lost\.arrow, which is missing"):
        place.find()


@pytest.mark.parametrize(
    ("written", "revision"),
    [("v1.0", "v1.0"), ("refs/pr/12", "refs/pr/12"), ("refs%2Fpr%2F12", "refs/pr/12"), ("my%2Fbranch", "my/branch")],
)
def test_hub_revisions(written, revision, hub):
    hub.add("en/train.csv en/test.csv fr/train.csv")
    assert hub.find("train", f"@{written}/en") == "en/train.csv" and hub.revisions == {revision}
    assert [path.name for path in hub.folder.rglob("*.csv")] == ["train.csv"]  # nothing else was fetched


def test_the_hubs_conversion_to_parquet(hub):
    converted = "@refs/convert/parquet"
    hub.add("en/partial-train/0000.parquet en/partial-train/0001.parquet en/test/0000.parquet")
    assert hub.find("train", converted) == "en/partial-train/0000.parquet en/partial-train/0001.parquet"
    hub.add("fr/train/0000.parquet")
    with pytest.raises(UserError, match=f"fr: hf://datasets/us/ferries{converted}/fr"):
        hub.find("train", converted)
    assert hub.find("train", f"{converted}/fr") == "fr/train/0000.parquet"
    hub.add("default/train/0000.parquet")
    assert hub.find("train", converted) == "default/train/0000.parquet" and hub.revisions == {converted[1:]}


@pytest.mark.slow
def test_a_hub_data_set_from_a_local_stand_in_and_then_offline(make_config, tmp_path):
    line = b'{"prompt": "Far?", "completion": "No."}\n'
    files = {"README.md": b"x", "data/train-0.jsonl": line * 2, "data/test-0.jsonl": line * 4, "data/dev.jsonl": line}
    commit = "a" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            folders = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in files.items()
            ]
            info = {"id": "us/qa", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = (
                files.get(path.partition(f"/resolve/{commit}/")[2])
                or json.dumps(folders if "/tree/" in path else info).encode()
            )
            self.send_response(200 if "datasets/us/qa" in path else 404)
            for header in {
                "Content-Length": len(body),
                "ETag": hashlib.sha1(body).hexdigest(),
                "X-Repo-Commit": commit,
            }.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    config = make_config(
        data__train="hf://datasets/us/qa", data__val="hf://datasets/us/qa/data/test-*.jsonl", data__seq_len=128
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        local = {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_DISABLE_TELEMETRY": "1", "no_proxy": "127.0.0.1"}
        command = [sys.executable, "-m", "jtrain.main", "prepare", "--json", *support.flags(config)]
        shown = subprocess.run(command, env=os.environ | hub | local, stdout=subprocess.PIPE, check=True).stdout
        server.shutdown()
    offline = os.environ | hub | local | {"HF_HUB_OFFLINE": "1"}
    assert subprocess.run(command, env=offline, stdout=subprocess.PIPE, check=True).stdout == shown
    assert not list(tmp_path.rglob("dev.jsonl"))
    assert [json.loads(shown)[split]["records"] for split in ("train", "val")] == [2, 4]
