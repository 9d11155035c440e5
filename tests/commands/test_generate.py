import pytest
import support
from support import chat, flags, write_jsonl

from jtrain.data.tokenizer import byte_tokenizer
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
