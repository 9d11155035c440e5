import numpy_model
import pytest
import support
from support import chat, flags, write_jsonl

import jtrain
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.files import read_cached
from jtrain.kernels.dispatch import Backends
from jtrain.main import main


def test_a_character_is_streamed_only_when_whole():
    tokenizer = byte_tokenizer()
    assert list(tokenizer.decode_as_they_come(tokenizer.encode("é🙂a"))) == ["é", "🙂", "a"]


def test_a_run_shows_its_answers_and_generates_them_again(make_config, tmp_path, capsys):
    train = write_jsonl(tmp_path / "chat.jsonl", [chat("a, b", "\x1b[2J")])
    config = make_config(data__train=train, data__val=train, optimizer__lr=1e-2, training__max_steps=30)
    assert main([*flags(config), "--config.tracking.sample_prompts=a, b", "--config.tracking.sample_tokens=8"]) == 0
    before, after = support.events(config, "sample")
    assert (before["step"], after["step"], after["prompt"], after["text"]) == (0, 30, "a, b", "\x1b[2J")
    shown = capsys.readouterr().out
    assert "After:\n    \\x1b[2J" in shown and "\x1b" not in shown
    assert main(["generate", config.training.output_dir, "--prompt=a, b"]) == 0
    assert capsys.readouterr().out == "\\x1b[2J\n"


@pytest.mark.parametrize(
    ("flag", "cause"),
    [("--top-p=0", "--top-p"), ("--config.optimizer.lr=1", "no effect"), (f"--system={'x' * 5000}", "4096 positions")],
    ids=["top-p", "key", "length"],
)
def test_bad_arguments(flag, cause, base, capsys):
    assert main(["generate", str(base), "--prompt=x", flag]) == 2
    assert cause in capsys.readouterr().err


RECORDS = [chat("a", "withheld") | {"id": 1}, {"prompt": "é\u2028"}, {"prompt": "x" * 5000}, chat("a", "b", "c")]


def answer_file(base, folder, *more, records=RECORDS):
    prompts = write_jsonl(folder / "prompts.jsonl", records)
    return main(
        ["generate", str(base), f"--prompts={prompts}", f"--output={folder}/out.jsonl", "--max-new-tokens=6", *more]
    )


def test_a_file_is_answered_in_its_order_as_typed_prompts_are(base, tmp_path, capsys):
    assert answer_file(base, tmp_path) == 0
    lines = support.read_jsonl(tmp_path / "out.jsonl")
    assert [{name: line[name] for name in record} for record, line in zip(RECORDS, lines, strict=True)] == RECORDS
    assert lines[0].keys() == {"messages", "id", "generated", "generated_ids", "finish_reason"}
    assert "too long" in lines[2]["error"] and lines[2]["generated"] is None and "line 3" in capsys.readouterr().err
    prompt = byte_tokenizer().encode_prompt("a", chat=True)
    logits = numpy_model.logits(base, prompt + lines[0]["generated_ids"])[len(prompt) - 1 : -1, :259]
    assert (lines[0]["generated_ids"], lines[0]["finish_reason"]) == (logits.argmax(1).tolist(), "length")
    assert jtrain.load(base).generate(["a", chat("a", "b", "c")["messages"]], max_new_tokens=6) == [
        lines[0]["generated"],
        lines[3]["generated"],
    ]


def test_a_repeated_prompt_is_answered_each_time(base, capsys):
    def shown(*prompts):
        assert main(["generate", str(base), "--raw", "--max-new-tokens=6", *(f"--prompt={x}" for x in prompts)]) == 0
        return capsys.readouterr().out

    assert shown("one", "two") == shown("one") + "\n" + shown("two")


def test_an_interrupted_file_goes_on_with_the_same_samples(base, tmp_path, capsys):
    sampling, output = ["--temperature=2", "--samples=3"], tmp_path / "out.jsonl"
    assert answer_file(base, tmp_path, *sampling, "--batch-size=2") == 0
    whole = output.read_bytes()
    lines = support.read_jsonl(output)
    assert [line["sample"] for line in lines] == [0, 1, 2] * 4 and len({line["generated"] for line in lines[:3]}) == 3
    for kept in (5, whole.index(b"\n") + 1, len(whole) // 2, len(whole) - 1, len(whole)):
        output.write_bytes(whole[:kept])
        assert (
            answer_file(base, tmp_path, *sampling, "--batch-size=2", *[f"--seed={seed_of(tmp_path)}"] * (kept == 5))
            == 0
        )
        assert output.read_bytes() == whole
    assert "has 12 of its 12 lines" in capsys.readouterr().err

    other = support.write_model(tmp_path / "other", seed=1)
    for source, flags_, records, cause in (
        (other, sampling, RECORDS, "another model"),
        (base, [*sampling, "--top-k=5"], RECORDS, "another top_k"),
        (base, [*sampling, "--system=Hi"], RECORDS, "another way of prompting"),
        (base, sampling, RECORDS[::-1], "line 1 is not an answer"),
        (base, sampling, RECORDS[:1], "line 4 is not an answer"),
    ):
        assert answer_file(source, tmp_path, *flags_, records=records) == 2
        assert cause in capsys.readouterr().err and output.read_bytes() == whole


def seed_of(folder):
    return read_cached(folder / ".out.jsonl.jtrain")["seed"]


@pytest.mark.parametrize("text", ['{"prompt": "a"}', '{"prompt": "a"}\n', "my notes"])
def test_another_file_is_never_overwritten(text, base, tmp_path):
    (tmp_path / "out.jsonl").write_text(text)
    assert answer_file(base, tmp_path, records=[{"prompt": "a"}]) == 2
    assert (tmp_path / "out.jsonl").read_text() == text


def test_a_run_generates_without_the_backend_that_it_trained_with(make_config, monkeypatch):
    jtrain.fit(config := make_config(kernels__attention="xla", training__max_steps=1))
    asked, choose = [], Backends.choose
    monkeypatch.setattr(Backends, "choose", lambda self, name, *more: asked.append(name) or choose(self, name, *more))
    assert main(["generate", config.training.output_dir, "--prompt=a", "--max-new-tokens=1"]) == 0
    assert asked[0] == "auto"


def test_an_output_beside_the_prompts_is_not_read_as_prompts(base, tmp_path):
    write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a"}])
    for _ in range(2):
        assert (
            main(["generate", str(base), f"--prompts={tmp_path}", f"-o={tmp_path}/b.jsonl", "--max-new-tokens=6"]) == 0
        )
    assert len(support.read_jsonl(tmp_path / "b.jsonl")) == 1
