"""Each kind of file, as people save it."""

import concurrent.futures
import csv
import gzip
import hashlib
import http.server
import io
import json
import os
import subprocess
import sys
import threading

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import support
import zstandard
from support import corpus_of, tool_use, write_jsonl

from jtrain.data.formats import json_records
from jtrain.data.sources import find_files
from jtrain.data.tokenizer import byte_tokenizer, load_tokenizer
from jtrain.errors import UserError

BYTES = byte_tokenizer()
ROWS = [("Café, “au” lait?", 'He said "oui";\nthen left'), (" 007", "1.50")]
RECORDS = [{"prompt": prompt, "completion": reply} for prompt, reply in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def table(delimiter=",", header=("prompt", "completion"), above=(), between=()):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*above, header, ROWS[0], *between, ROWS[1]])
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, tokenizer=BYTES, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return corpus_of(tmp_path / name, tokenizer, **options)

    return read


FILES = {
    "wrapped.json": json.dumps({"version": 1.25, "examples": RECORDS, "note": "x"}, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "array of lines.json": f"[\n{json.dumps(RECORDS[0])},\n{json.dumps(RECORDS[1])}\n]",
    "a.csv": table(),
    "semicolons.CSV": table(";", (" Prompt", "COMPLETION ")).encode("utf-8-sig"),
    "titled.csv": table(above=[["Export, May"], [], ["", ""]], between=[[], ["", ""], ["prompt", "completion"]]),
    "excel.txt": table("\t").encode("utf-16"),
    "windows.csv": table().encode("cp1252"),
    "really-csv.jsonl": table(),
    "really-json.csv": LINES,
    "a.parquet": parquet(RECORDS),
    "really-parquet.json": parquet(RECORDS),
    "a.parquet.gz": gzip.compress(parquet(RECORDS)),
    "a.tsv.gz": gzip.compress(table("\t").encode()),
    "two frames.jsonl.zst": zstandard.compress(LINES[:30]) + zstandard.compress(LINES[30:]),
    "really-gzip.jsonl": gzip.compress(LINES),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_clean_ids(name, read, monkeypatch):
    monkeypatch.setattr(json_records, "_CHUNK", 7)  # so that values are cut at every kind of place
    assert read(name, FILES[name]).ids.tolist() == read("clean.jsonl", LINES).ids.tolist()


BAD_FILES = {
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], "Cannot read"),
    "cut.jsonl.zst": (zstandard.compress(LINES)[:-4], "Cannot read"),
    "cut.parquet": (parquet(RECORDS)[:-20], "as Parquet"),
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "line 9: not valid JSON"),
    "sheet.csv": (b"PK\x03\x04", "save it as CSV"),
    "noise.txt": (bytes(range(256)), "binary"),
    "russian.csv": ("text\nПривет, мир".encode("cp1251"), "line 2.*data.encoding"),
    "mixed.jsonl": ('{"text": "é"}\n'.encode() + '{"text": "é"}\n'.encode("cp1252"), "line 2.*not UTF-8"),
    "headless.csv": ("a,b\nc,d\n", "data.input_column"),
    "unquoted.csv": ("prompt,completion\na,b\nc,d,e\n", "line 3: 3 cells under 2 columns"),
    "unclosed.csv": ('prompt,completion\na,"b\nc,d\n', "line 2: a quote is not closed"),
    "twins.csv": ("text,Text\na,b\n", "two columns"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "appears twice"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 101 + "]" * 101 + "}", "more than 100 deep"),
    "deeper.jsonl": ('{"text": "a"}\n{"text": "b"}\n' + "[" * 100_000, "line 3: nested more than 100 deep"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_file_names_its_cause(name, read):
    with pytest.raises(UserError, match=BAD_FILES[name][1]):
        read(name, BAD_FILES[name][0])


@pytest.mark.parametrize("before", ["[", '{"text": "a"}\n{"text": "b"}\n'])
def test_a_record_past_the_limit_is_refused(before, read, monkeypatch):
    monkeypatch.setattr(json_records, "MOST_CHARACTERS", 1000)
    with pytest.raises(UserError, match="over the limit"):
        read("long.jsonl", before + json.dumps({"text": "x" * 1_000_000}))


@pytest.mark.parametrize(
    ("name", "content", "options", "expected"),
    [
        ("a.csv", "text\nПривет, мир".encode("cp1251"), {"encoding": "cp1251"}, "Привет, мир"),
        ("a.tsv", 'id\ttext\n1\t"Hi" he said\n', {}, '"Hi" he said'),
        ("a.md", "Code, tests and docs\nare all here.\n", {}, "Code, tests and docs\nare all here.\n"),
        ("a.csv", "text\nfirst\nsome, code, here\n", {}, "first<|endoftext|>some, code, here"),
        ("a.csv", "Text\n\nid,text\n1,a\n", {}, "a"),
        ("a.txt", "[Chapter 1]\nText\n", {}, "[Chapter 1]\nText\n"),
        ("a.txt", "Text\r\nof a book", {}, "Text\nof a book"),
    ],
)
def test_text_that_could_be_misread(name, content, options, expected, read):
    assert BYTES.decode(read(name, content, **options).ids[:-1].tolist()) == expected


def test_parquet_rows_do_not_gain_each_others_tool_fields(read):
    qwen, rows = (
        load_tokenizer(support.shared("models/qwen2.5-0.5b")),
        [tool_use({"city": "Oslo"}), tool_use({"zip": "1"}, "zip")],
    )
    assert read("a.parquet", parquet(rows), qwen).ids.tolist() == read("a.json", json.dumps(rows), qwen).ids.tolist()


@pytest.mark.parametrize(("version", "masked"), [(1, False), (2, True)])
def test_llmq_token_files(version, masked, read):
    tokens, mask = [1, 2, 3, 256, 4, 5, 6, 7, 8, 256, 9, 10], [0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1]
    header = b"BIN.TOK\n" + np.array([version, 4, len(tokens), 259, masked], "<i4").tobytes()
    content = (
        header.ljust(1024, b"x")
        + np.array(tokens, "<i4").tobytes()
        + np.packbits(mask, bitorder="little").tobytes() * masked
    )
    corpus = read("a.bin", content)
    assert (corpus.ids.tolist(), corpus.lengths.tolist()) == (tokens, [4, 6, 2])
    assert corpus.is_target.tolist() == (mask if masked else [0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 1])
    with pytest.raises(UserError, match="cut short"):
        read("b.bin", content[:-1])


def test_folders_and_patterns(tmp_path, capsys):
    for name in (
        "a/train-1.jsonl",
        "a/train-0.csv.gz",
        "a/test.jsonl",
        "b/x.txt",
        "b/y/z.json",
        "b/README.md",
        "b/.x.txt",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()

    def names(name, split="train"):
        return [path.name for path in find_files(str(tmp_path / name), split, "data.train")]

    assert names("a") == ["train-0.csv.gz", "train-1.jsonl"] and "test.jsonl" in capsys.readouterr().err
    assert (names("a", "val"), names("b"), names("**/*.jsonl")) == (
        ["test.jsonl"],
        ["x.txt", "z.json"],
        ["test.jsonl", "train-1.jsonl"],
    )
    with pytest.raises(UserError, match="does not exist"):
        names("a/*.parquet")


def test_several_writers_of_one_cache_entry(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{tmp_path} {number}"} for number in range(3000)])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(lambda _: corpus_of(path, BYTES), range(4)))
    assert len({(corpus.folder, corpus.ids.tobytes()) for corpus in corpora}) == 1


def test_a_hub_data_set_from_a_local_stand_in(make_config, tmp_path):
    files = {"README.md": b"x", "data/train-0.parquet": parquet(RECORDS), "data/test-0.jsonl": LINES * 2}
    commit = "a" * 40

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            listing = [
                {"type": "file", "path": n, "size": len(x), "oid": hashlib.sha1(x).hexdigest()}
                for n, x in files.items()
            ]
            info = {"id": "us/qa", "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            body = (
                files.get(path.partition(f"/resolve/{commit}/")[2])
                or json.dumps(listing if "/tree/" in path else info).encode()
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
    assert [json.loads(shown)[split]["records"] for split in ("train", "val")] == [2, 4]
