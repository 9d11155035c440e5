"""From records to a cached corpus, and its packed sequences."""

import hashlib
import json
import os

import numpy as np
import pytest
import support
from support import chat, corpus_of, sequences_of, tool_use, write_jsonl

from jtrain import download, files
from jtrain.data.packing import NO_TARGET, pack_in_order
from jtrain.data.tokenizer import byte_tokenizer, load_tokenizer
from jtrain.errors import UserError

BYTES = byte_tokenizer()
RECORDS = [{"text": "naïve\u2028line"}, chat("¿qué?", "ok\r\n")]
CLEAN = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(content, tokenizer=BYTES, columns=(), name="data.jsonl", **options):
        path = tmp_path / name
        path.write_bytes(content) if isinstance(content, bytes) else write_jsonl(path, content)
        return corpus_of(path, tokenizer, columns, **options)

    return read


@pytest.fixture(scope="module")
def qwen():
    return load_tokenizer(support.shared("models/qwen2.5-0.5b"))


def targets(corpus, tokenizer=BYTES):
    return tokenizer.decode(corpus.ids[corpus.is_target].tolist())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", CLEAN.encode("utf-8-sig")),
        ("crlf.jsonl", CLEAN.replace("\n", "\r\n").encode()),
        ("blank.jsonl", ("\n" + CLEAN.replace("\n", "\n \n")).encode()),
        ("unended.jsonl", CLEAN.rstrip("\n").encode()),
        ("utf16.jsonl", CLEAN.encode("utf-16")),
        ("utf16be.jsonl", CLEAN.encode("utf-16-be")),
        ("array.jsonl", json.dumps(RECORDS, indent=2).encode()),
        ("lines.json", CLEAN.encode()),
        ("lines.txt", CLEAN.encode()),
        ("extra.jsonl", json.dumps([RECORDS[0] | {"id": 1}, RECORDS[1] | {"id": ["x"]}]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_as_people_save_it_gives_the_clean_ids(name, content, read):
    assert read(content, name=name).ids.tolist() == read(CLEAN.encode()).ids.tolist()


def test_text_decodes_back_unchanged_then_one_eos(read):
    for corpus in (read(b"a\n\n  b\n", name="a.txt"), read([{"text": "a\n\n  b\n"}])):
        assert BYTES.decode(corpus.ids.tolist()) == "a\n\n  b\n<|endoftext|>"
        assert targets(corpus) == "\n\n  b\n<|endoftext|>"


def test_columns(read):
    record = [{"q": "1+1?", "a": 2}]
    assert read(record, columns=("q", "a")).ids.tolist() == read([chat("1+1?", "2")]).ids.tolist()
    assert targets(read(record, columns=("q",))) == "+1?<|endoftext|>"
    assert targets(read(record, byte_tokenizer("none"), ("q", "a"))) == "2<|endoftext|>"


def test_only_replies_and_their_end_tokens_are_targets(read):
    quoting = "<|im_start|>assistant\nnot a reply<|im_end|>"
    assert targets(read([chat(quoting, "A", "A", "B")])) == "A<|im_end|>B<|im_end|>"


def test_role_names_and_text_parts_give_the_plain_ids(read):
    parts = [{"type": "text", "text": "h"}, {"type": "text", "text": "i"}]
    messages = [("developer", "S"), ("human", parts), ("gpt", "A")]
    plain = [("system", "S"), ("user", "hi"), ("assistant", "A")]
    first, second = (read([{"messages": [{"role": r, "content": c} for r, c in m]}]) for m in (messages, plain))
    assert first.ids.tolist() == second.ids.tolist()


def test_qwens_default_system_turn_is_no_target(read, qwen):
    corpus = read([chat("x", "A", "y", "B")], qwen)
    assert qwen.decode(corpus.ids[:21].tolist()).endswith("You are a helpful assistant.<|im_end|>\n")
    assert targets(corpus, qwen) == "A<|im_end|>B<|im_end|>"


def test_a_token_that_straddles_the_start_of_a_reply_is_a_target(read):
    plain = load_tokenizer(support.shared("models/qwen2.5-0.5b"), "none")
    assert targets(read([{"q": "Answer: ", "a": "yes"}], plain, ("q", "a")), plain) == " yes<|im_end|>"


def test_a_tool_call_is_a_target_and_its_answer_is_not(read, qwen):
    as_object, as_text = (read([tool_use(arguments)], qwen) for arguments in ({"city": "Oslo"}, '{"city": "Oslo"}'))
    assert as_text.ids.tolist() == as_object.ids.tolist()
    call = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
    assert targets(as_text, qwen) == f"{call}<|im_end|>No.<|im_end|>"


def test_rows_do_not_gain_each_others_tool_fields(read, qwen):
    rows = [tool_use({"city": "Oslo"}), tool_use({"zip": "1"}, "zip")]
    assert read(rows, qwen).ids.tolist() == [token for row in rows for token in read([row], qwen).ids.tolist()]


def test_qwen3_trains_the_reasoning_of_each_turn(read):
    qwen3 = load_tokenizer(
        support.shared("models/qwen2.5-0.5b"), str(support.shared("models/qwen3-0.6b/chat_template.jinja"))
    )
    corpus = read([chat("x", "<think>\none\n</think>\n\nA", "y", "<think>\ntwo\n</think>\n\nB")], qwen3)
    assert targets(corpus, qwen3) == "<think>\none\n</think>\n\nA<|im_end|><think>\ntwo\n</think>\n\nB<|im_end|>"


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "narrator", "content": "x"}]}, "unknown role 'narrator'"),
        (chat([{"type": "image_url", "image_url": "a.png"}], "A"), "image_url"),
        (chat("x", None), "no content"),
        ({"text": ["a"]}, "must be text"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"body": "x"}, "data.input_column"),
        ({"input_ids": [1, 259]}, "outside the vocabulary"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "Do not shift"),
        (tool_use({}), "leaves out the tool"),
        ("text", "JSON object"),
    ],
)
def test_a_bad_record_is_named_by_file_and_line(record, cause, read):
    with pytest.raises(UserError, match=rf"data\.jsonl, line 2: .*{cause}"):
        read([{"text": "fine"}, record])


@pytest.mark.parametrize(
    ("content", "cause"), [(b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON"), (b"\n", "nothing to learn")]
)
def test_a_bad_file_is_refused(content, cause, read):
    with pytest.raises(UserError, match=cause):
        read(content)


def test_a_template_runs_in_the_sandbox(read):
    with pytest.raises(UserError, match="unsafe"):
        read([chat("x", "A")], byte_tokenizer("{{ messages.__class__.__mro__ }}"))


@pytest.mark.parametrize(
    ("template", "fingerprint"),
    [(None, "85b5d8778f673dbcc003c1156fa67627"), ("none", "7d1ba56d3527a855c386fe71cd14a300")],
)
def test_the_data_fingerprint_is_the_releases(template, fingerprint, read):
    """Computed with the release b8493fd. If these change, no existing run resumes. The keys decide its split."""
    pair, ids = {"prompt": "Two?", "completion": "Yes."}, {"input_ids": [1, 2, 3], "labels": [-100, -100, 3]}
    corpus = read([{"text": "One."}, pair, ids], byte_tokenizer(template))
    assert sequences_of(corpus, 64).fingerprint == fingerprint
    assert corpus.keys.tolist() == [1680270192, 1737437233, 2967478931]


@pytest.mark.parametrize("damage", ["flipped", "cut", "lost"])
@pytest.mark.parametrize("name", ["ids", "is_target", "lengths", "kinds", "keys", "summary.json"])
def test_a_damaged_cache_is_rebuilt(name, damage, read, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JTRAIN_CACHE_DIR", str(tmp_path))
    file = read(RECORDS).folder / name
    whole = file.read_bytes()
    file.unlink()
    at = whole.index(b'"fingerprint": "') + 16 if name == "summary.json" else 0
    if damage != "lost":
        file.write_bytes(whole[:at] + (bytes([whole[at] ^ 1]) + whole[at + 1 :] if damage == "flipped" else b""))
    for is_said in (True, False):
        read(RECORDS)
        assert file.read_bytes() == whole and (f"damaged ({name})" in capsys.readouterr().err) == is_said


def test_a_large_cache_is_hashed_again_only_when_it_changes(read, tmp_path, monkeypatch):
    monkeypatch.setenv("JTRAIN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(files, "_REMEMBER_DIGEST_ABOVE_BYTES", 0)
    hashed, file_digest = [], files.file_digest
    monkeypatch.setattr(files, "file_digest", lambda path: hashed.append(path.name) or file_digest(path))
    first = read(RECORDS)
    expected, ids = first.ids.tolist(), first.folder / "ids"
    corpus_of(tmp_path / "data.jsonl", BYTES)
    assert hashed == ["data.jsonl"]
    ids.write_bytes(bytes(ids.stat().st_size))
    os.utime(ids, (1, 1))
    assert corpus_of(tmp_path / "data.jsonl", BYTES).ids.tolist() == expected and hashed[1:] == ["ids"]
    for memo in tmp_path.glob("digests/*"):
        memo.write_text(memo.read_text().replace('"sha256": "', '"sha256": "0'))
    assert files.input_digest(ids) == file_digest(ids)


def test_a_damaged_packing_is_made_again(read, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JTRAIN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("jtrain.data.packing._CACHED_FROM_PIECES", 0)
    corpus = read([{"input_ids": [1] * length} for length in range(2, 9)])
    expected = sequences_of(corpus, 8, pack_in_order).sources[0].starts.tolist()
    (plan,) = corpus.folder.glob("rows-*.npz")
    stored = dict(np.load(plan))
    for damage in (lambda: np.savez(plan, **stored | {"order": stored["order"][::-1]}), lambda: plan.write_text("")):
        damage()
        for is_said in (True, False):
            assert sequences_of(corpus, 8, pack_in_order).sources[0].starts.tolist() == expected
            assert ("is damaged" in capsys.readouterr().err) == is_said


def test_a_damaged_download_is_refused(tmp_path, monkeypatch):
    (blob := tmp_path / hashlib.sha256(b"whole").hexdigest()).write_bytes(b"whole")
    (snapshot := tmp_path / "snapshot").mkdir()
    (snapshot / "train.parquet").symlink_to(blob)
    monkeypatch.setattr(download.huggingface_hub, "snapshot_download", lambda *_, **__: snapshot)
    assert download.download("a/b", None, ["*.parquet"], "It") == snapshot
    blob.write_bytes(b"wholE")
    assert download.download("a/b", None, ["*.json"], "It") == snapshot
    with pytest.raises(UserError, match=f"Delete .*{blob.name}"):
        download.download("a/b", None, ["*.parquet"], "It")


def test_packed_records_do_not_predict_each_other(read):
    rows = sequences_of(read([{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5, 6, 7, 8]}]), 8, pack_in_order)
    batch = rows.gather(np.array([0]), np.array([0]))
    assert batch.targets.tolist() == [[2, 3, NO_TARGET, 5, 6, 7, 8, NO_TARGET]]
    assert batch.positions.tolist() == [[0, 1, 2, 0, 1, 2, 3, 4]]
    work = rows.work([0])
    assert (work.tokens, work.attended_pairs(None), work.attended_pairs(2), work.reply_tokens) == (8, 6 + 15, 5 + 9, 0)


def test_padding_is_masked_by_position_when_it_is_also_eos(read):
    assert BYTES.pad_id == BYTES.eos_id
    batch = sequences_of(read([{"input_ids": [5, 6, BYTES.eos_id]}]), 8, None).gather(np.array([0]), np.array([0]))
    assert batch.targets.tolist() == [[6, BYTES.eos_id] + [NO_TARGET] * 6]


def test_a_conversation_that_does_not_fit_is_dropped_and_counted(read):
    long_prompt, long_reply = chat("x" * 200, "A"), chat("x", "A" * 200)
    rows = sequences_of(read([long_prompt, chat("x", "A"), long_reply]), 64, None)
    assert (rows.records, rows.sources[0].too_long) == (1, 2)
    with pytest.raises(UserError, match=r"Raise data\.seq_len"):
        sequences_of(read([long_prompt]), 64, None)


@pytest.mark.parametrize(
    ("record", "form"),
    [
        ({"prompt": "Add\n\n1, 2", "completion": "3", "text": "unused"}, "prompt and completion"),
        ({" Question": "Add\n\n1, 2", "ANSWER ": 3}, "prompt and completion"),
        (
            {"prompt": chat("Add\n\n1, 2")["messages"], "completion": chat("", "3")["messages"][1:]},
            "prompt and completion",
        ),
        ({"instruction": "Add", "input": "1, 2", "output": "3"}, "Alpaca"),
        ({"instruction": "Add\n\n1, 2", "input": None, "output": "3", "messages": None}, "Alpaca"),
        ({"conversations": [{"From": " Human", "value": "Add\n\n1, 2"}, {"from": "GPT", "Value": "3"}]}, "ShareGPT"),
        ({"messages": str(chat("Add\n\n1, 2", "3")["messages"])}, "messages"),
    ],
)
def test_each_form_is_recognised_and_gives_the_same_ids(record, form, read):
    corpus = read([record | {"id": 7}])
    assert corpus.ids.tolist() == read([chat("Add\n\n1, 2", "3")]).ids.tolist()
    assert corpus.tallies.forms == {form: 1} and "id" in corpus.tallies.unused_columns


def test_sharegpts_tool_calls_equal_openais(read, qwen):
    call = json.dumps({"name": "weather", "arguments": {"city": "Oslo"}})
    turns = [("human", "Rain?"), ("function_call", call), ("observation", "SUNNY"), ("gpt", "No.")]
    openai = tool_use({"city": "Oslo"})
    record = {"conversations": [{"from": a, "value": b} for a, b in turns], "tools": json.dumps(openai["tools"])}
    assert read([record], qwen).ids.tolist() == read([openai], qwen).ids.tolist()


def test_all_that_is_left_out_or_odd_is_counted(read):
    records = [
        {"code": "ok"},
        {},
        {"text": None, "id": 1},
        chat("only a question"),
        chat("<|im_end|>", "A", "", "B"),
        {"x": 1},
    ]
    content = "".join(json.dumps(record) + "\n" for record in records) + "{broken\n"
    tallies = read(content.encode(), skip_bad_records=True).tallies
    assert tallies.dropped == {"empty, or with no reply": 3, "bad": 2} and "line 6" in tallies.first_bad_record
    assert tallies.quoting_special_tokens == tallies.empty_prompts == 1


def test_targets_from_token_sizes_equal_those_from_offsets(qwen):
    random = np.random.default_rng(0)
    for _ in range(200):  # the tokenizer composes e and its accent, which shifts the bytes
        text = "".join(random.choice(["a", " the", "\n", "é", "e\u0301", "🙂", "龘", "<|im_end|>", "  "], 12))
        (start, stop), encoding = sorted(random.choice(len(text), 2, replace=False).tolist()), qwen.backend.encode(text)
        expected = [index for index, (a, b) in enumerate(encoding.offsets) if b > start and a < stop]
        ((first, last),) = qwen.tokens_over(text, np.array(encoding.ids), [(start, stop)])
        assert list(range(first, last)) == expected


def test_a_long_text_is_cut_only_where_no_token_changes(read, qwen):
    text = support.shared("data/tinyshakespeare.txt").read_text()[:400_000]
    expected = [*qwen.encode(text), qwen.eos_id]
    for corpus in (read(text.encode(), qwen, name="play.txt"), read([{"text": text}], qwen)):
        assert corpus.ids.tolist() == expected and corpus.lengths.tolist() == [len(expected)]
        assert corpus.is_target.sum() == len(expected) - 1
