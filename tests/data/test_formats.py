"""Each kind of file, as people save it."""

import bz2
import concurrent.futures
import csv
import gzip
import io
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
import support
import zstandard
from support import corpus_of, tool_use, write_jsonl

from jtrain import files
from jtrain.data.readers import json_records
from jtrain.data.readers.formats import Reader
from jtrain.data.record_forms import Columns
from jtrain.data.tokenizer import byte_tokenizer, load_tokenizer
from jtrain.errors import UserError

BYTES = byte_tokenizer()
IS_HEADER = Columns().is_header
ROWS = [("Café, “au” lait?", 'He said "oui";\nthen left'), (" 007", "1.50")]
RECORDS = [{"prompt": prompt, "completion": reply} for prompt, reply in ROWS]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()


def table(delimiter=",", header=("prompt", "completion"), above=(), between=()):
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerows([*above, header, ROWS[0], *between, ROWS[1]])
    return text.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def arrow(records, new_writer=pyarrow.ipc.new_stream):
    rows = pyarrow.Table.from_pylist(records)
    with new_writer(file := io.BytesIO(), rows.schema) as writer:
        writer.write_table(rows, max_chunksize=1)
    return file.getvalue()


def lines(values):
    return "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)


def sheet(records):
    writer = csv.DictWriter(text := io.StringIO(), dict.fromkeys(name for record in records for name in record))
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


@pytest.fixture
def records_of(tmp_path):
    def records_of(name, content, is_header=IS_HEADER):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return [record.content for record in Reader(tmp_path / name, is_header)]

    return records_of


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
    **{f"level {level}.jsonl.bz2": bz2.compress(LINES, level) for level in (1, 5, 9)},
    "stream.arrow": arrow(RECORDS),
    "file.arrow": arrow(RECORDS, pyarrow.ipc.new_file),
    "stream.arrow.gz": gzip.compress(arrow(RECORDS)),
    "pandas.csv": f',prompt,completion\n0,"{ROWS[0][0]}","He said ""oui"";\nthen left"\n1, 007,1.50\n',
    **{f"{form}.jsonl": lines(RECORDS).encode(form) for form in ("utf-16-le", "utf-32", "utf-32-be")},
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_clean_ids(name, read, monkeypatch):
    monkeypatch.setattr(json_records, "_CHUNK", 7)  # so that values are cut at every kind of place
    assert read(name, FILES[name]).ids.tolist() == read("clean.jsonl", LINES).ids.tolist()


BAD_FILES = {
    "cut.jsonl.gz": (gzip.compress(LINES)[:-12], "Cannot read"),
    "cut.jsonl.zst": (zstandard.compress(LINES)[:-4], "Cannot read"),
    "cut.parquet": (parquet(RECORDS)[:-20], "as Parquet"),
    "cut.arrow": (arrow(RECORDS)[:-20], "as Arrow"),
    "tokens.bin": (np.random.default_rng(0).integers(0, 65, 4000).astype("<u2").tobytes(), "binary"),
    "cut emoji.txt": ("Grüße aus Köln 🙂".encode()[:-1], "line 1.*not UTF-8"),
    "late system.json": (json.dumps({"data": RECORDS, "system": "Be brief."}), "system comes after the list"),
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
    qwen = load_tokenizer(support.shared("models/qwen2.5-0.5b"))
    rows = [tool_use({"city": "Oslo"}), tool_use({"zip": "1"}, "zip")]
    assert read("a.parquet", parquet(rows), qwen).ids.tolist() == read("a.json", json.dumps(rows), qwen).ids.tolist()


@pytest.mark.parametrize(("version", "masked"), [(1, False), (2, True)])
def test_llmq_token_files(version, masked, read):
    tokens, mask = [1, 2, 3, 256, 4, 5, 6, 7, 8, 256, 9, 10], [0, 0, 1, 1, 0, 1, 0, 0, 1, 1, 0, 1]
    header = b"BIN.TOK\n" + np.array([version, 4, len(tokens), 259, masked], "<i4").tobytes()
    bits = np.packbits(mask, bitorder="little").tobytes() if masked else b""
    content = header.ljust(1024, b"x") + np.array(tokens, "<i4").tobytes() + bits
    corpus = read("a.bin", content)
    assert (corpus.ids.tolist(), corpus.lengths.tolist()) == (tokens, [4, 6, 2])
    assert corpus.is_target.tolist() == (mask if masked else [0, 1, 1, 1, 0, 1, 1, 1, 1, 1, 0, 1])
    with pytest.raises(UserError, match="cut short"):
        read("b.bin", content[:-1])


def test_several_writers_of_one_cache_entry(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": f"{tmp_path} {number}"} for number in range(3000)])
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        corpora = list(pool.map(lambda _: corpus_of(path, BYTES), range(4)))
    assert len({(corpus.folder, corpus.ids.tobytes()) for corpus in corpora}) == 1


def encoding_of(content):
    return files.find_encoding(lambda: io.BytesIO(content), "a.txt", "Set data.encoding.")


def in_files(text):
    """Alone, in a table, and as one reply among much ASCII."""
    plain = [{"prompt": f"What is number {number}?", "completion": "Nothing much."} for number in range(300)]
    return [text, f"text\n{text}\n", lines([*plain, {"prompt": "Say something.", "completion": text}, *plain])]


@pytest.mark.parametrize(
    "text",
    ["", "é", "ab", "Ã©", "€€€§§§¶¶¶", "\x1b[0m\x07\x7f", "🙂", "# coding: cp1252\né", "x" * (3 << 20) + "é"],
    ids=range(9),
)
def test_valid_utf8_is_always_utf8(text, capsys):
    assert text.encode().decode(encoding_of(text.encode())) == text and not capsys.readouterr().err


@pytest.mark.parametrize("form", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
def test_wide_unicode_is_read_wherever_its_sample_is_cut(form):
    text = "We are glad 🙂 " * 500
    for shift in range(15):
        assert text[shift:].encode(form).decode(encoding_of(text[shift:].encode(form))) == text[shift:]


@pytest.mark.parametrize("text", ["Où est la bibliothèque ?", "Die Tür ist größer.", "¿Qué tal, señora?", "café"])
def test_western_text_is_read_with_a_warning(text, capsys):
    for content in in_files(text):
        assert encoding_of(content.encode("cp1252")) == "cp1252"
        assert "is read as Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1251", "Где находится вокзал?"),
        ("koi8_r", "Где находится вокзал?"),
        ("gbk", "火车站在哪里"),
        ("big5", "火車站在哪裡"),
        ("shift_jis", "駅はどこですか"),
        ("euc_kr", "기차역이 어디예요"),
        ("cp1253", "Πού είναι ο σταθμός"),
        ("cp1255", "איפה תחנת הרכבת"),
    ],
)
def test_other_code_pages_are_refused(encoding, text, tmp_path):
    for content in in_files(text):
        (tmp_path / "a.txt").write_bytes(content.encode(encoding))
        with pytest.raises(UserError, match=r"a\.txt, line \d+.*data\.encoding"):
            corpus_of(tmp_path / "a.txt", BYTES)


@pytest.mark.slow
def test_a_large_compressed_file_is_never_whole_in_memory():
    packed = gzip.compress(b"Plain words, line after line.\n" * 2_000_000 + "Voilà, c'est fini.".encode("cp1252"), 1)
    tracemalloc.start()
    encoding = files.find_encoding(lambda: gzip.GzipFile(fileobj=io.BytesIO(packed)), "a.txt.gz", "")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert encoding == "cp1252" and peak < 12 << 20


CHATS = [support.chat("Is it far?", "Two miles."), support.chat("Tea?", "Yes.", "Milk?", "No.")]
FIRST, SECOND = (chat["messages"] for chat in CHATS)


def message_rows(column="conversation_id"):
    """The two chats, interleaved as a log has them."""
    order = [(7, FIRST[0]), (3, SECOND[0]), (3, SECOND[1]), (7, FIRST[1]), (3, SECOND[2]), (3, SECOND[3])]
    return [{column: number} | message for number, message in order]


MESSAGE_FILES = {
    "one.json": (json.dumps(SECOND, indent=1), CHATS[1:]),
    "one.jsonl": (lines(SECOND), CHATS[1:]),
    "one.csv": (sheet(SECOND), CHATS[1:]),
    "wrapped.json": (json.dumps({"data": SECOND}), CHATS[1:]),
    "array a line.jsonl": (lines([FIRST, SECOND]), CHATS),
    "object and array.jsonl": (lines([CHATS[0], SECOND]), CHATS),
    "arrays.json": (json.dumps([FIRST, SECOND], indent=1), CHATS),
    "arrays.txt": (json.dumps([FIRST, SECOND]), CHATS),
    "rows.jsonl": (lines(message_rows()), CHATS),
    "rows.csv": (sheet(message_rows("Chat ID")), CHATS),
    "rows.parquet": (parquet(message_rows("sessionId")), CHATS),
    "repeated id.arrow": (arrow(message_rows("id")), CHATS),
    "merged cells.csv": (sheet([{"thread": 1} | FIRST[0], FIRST[1], {"thread": 2} | SECOND[0], *SECOND[1:]]), CHATS),
    "unsorted.csv": (sheet([{"turn": n + 8} | SECOND[n] for n in (2, 0, 3, 1)]), CHATS[1:]),
    "system.csv": (sheet([FIRST[0] | {"system": "Be brief."}, FIRST[1]]), [CHATS[0] | {"system": "Be brief."}]),
    "sharegpt.csv": (
        "From,Value\nhuman,Hi\ngpt,Code\n",
        [{"messages": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Code"}]}],
    ),
}


@pytest.mark.parametrize("name", MESSAGE_FILES)
def test_bare_messages_are_conversations(name, records_of):
    assert records_of(name, MESSAGE_FILES[name][0]) == MESSAGE_FILES[name][1]


def test_bare_messages_train_as_their_conversation(read):
    bare, whole = read("bare.json", json.dumps(SECOND)), read("whole.json", json.dumps(CHATS[1]))
    assert bare.is_chat and bare.fingerprint == whole.fingerprint


def test_records_that_only_look_like_messages_stay_as_they_are(records_of):
    assert records_of("a.jsonl", lines(FIRST), Columns("content").is_header) == FIRST
    assert records_of("a.jsonl", lines(FIRST), None) == FIRST  # as for a transform
    jobs = [{"role": "engineer", "content": "We are hiring."}]
    answers = [{"role": "user", "content": "forum", "question": "Why?", "answer": "Because."}]
    assert (records_of("b.jsonl", lines(jobs)), records_of("c.jsonl", lines(answers))) == (jobs, answers)


def test_a_bad_line_among_messages_cannot_be_skipped(read):
    with pytest.raises(UserError, match="line 3: not valid JSON"):
        read("a.jsonl", lines(SECOND[:2]) + "{oops}\n" + lines(SECOND[2:]), skip_bad_records=True)


def test_a_wrappers_other_keys_are_used_or_named(records_of, capsys):
    own = RECORDS[1] | {"system": "Own."}
    wrapper = {"version": 2, "system": "Be brief.", "persona": "a pirate", "data": [RECORDS[0], own], "tone": "dry"}
    assert records_of("a.json", json.dumps(wrapper)) == [RECORDS[0] | {"system": "Be brief."}, own]
    assert "are not used: persona, tone." in capsys.readouterr().err
    record = RECORDS[0] | {"examples": [RECORDS[1]]}
    assert records_of("b.json", json.dumps(record)) == [record]


def test_cells_under_no_name_are_reported(read):
    corpus = read("a.csv", ",prompt,completion,,\n0,Sum?,Four,wrong,\n")
    assert dict(corpus.tallies.unused_columns) == {"unnamed_column_4": 1}


def test_json_columns_are_decoded(records_of):
    texts = pyarrow.array([json.dumps(message) for message in FIRST], pyarrow.json_())
    column = pyarrow.ListArray.from_arrays([0, 2], texts)
    pyarrow.parquet.write_table(pyarrow.table({"messages": column}), file := io.BytesIO())
    assert records_of("a.parquet", file.getvalue()) == CHATS[:1]
