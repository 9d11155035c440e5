"""The manual's code runs, and its links lead somewhere."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import support
from support import ROOT

import jtrain
from jtrain.config.keys import to_settings
from jtrain.main import main, parse

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))}
EACH_PAGE = pytest.mark.parametrize("page", PAGES)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def commands(page):
    lines = "".join(blocks(page, "sh")).splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("jtrain ")]


@pytest.mark.slow
def test_the_python_page_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(blocks("python", "python")), names)
    assert (names["model"](names["x"]).argmax(-1) == (names["x"][:, 0] > 0)).mean() > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(
    ("page", "result"), [("fine-tuning", "mine-gguf/model.gguf"), ("pretraining", "runs/tiny/final/model.safetensors")]
)
def test_a_walk_through_runs_on_a_tiny_model(page, result, base, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, tmp_path / "Qwen/Qwen2.5-1.5B-Instruct")  # a folder comes before the Hub
    support.write_jsonl(tmp_path / "chats.jsonl", [support.chat(f"{n}?", f"It is {n}.") for n in range(80)])
    (tmp_path / "corpus.txt").write_text("Once upon a time. " * 100)
    (tmp_path / "mine.yaml").write_text(blocks("fine-tuning", "yaml")[0].replace("1024", "128"))
    for arguments in commands(page):
        if arguments != ["doctor"]:  # it has its own test, and would find fault with a GPU that tests leave alone
            assert main([*arguments, *["--config.training.max_steps=2"] * arguments[0].startswith("--")]) == 0
    assert (tmp_path / result).is_file()


@pytest.mark.slow
def test_the_page_on_measuring_a_gain_runs_on_a_tiny_model(base, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, tmp_path / "HuggingFaceTB/SmolLM2-135M-Instruct")
    subprocess.run([sys.executable, ROOT / "scripts/tickets.py", "tickets.jsonl", "--records=20"], check=True)
    (tmp_path / "tickets.yaml").write_text(blocks("measuring-a-gain", "yaml")[0])
    (tmp_path / "new.txt").write_text("My lamp is late.\n")
    assert [main(arguments) for arguments in commands("measuring-a-gain")] == [0] * 5
    assert "Paired difference: +0.000 (+0.000 to +0.000), within the noise." in capsys.readouterr().out
    assert len(support.read_jsonl("answers.jsonl")) == 1 and (tmp_path / "tickets-gguf/model.gguf").is_file()


@EACH_PAGE
def test_commands_and_configs_are_valid(page, tmp_path):
    for arguments in commands(page):
        name = getattr(parse(arguments)[0], "config", None)
        assert name in (None, "mine.yaml", "tickets.yaml") or jtrain.load_config(name)
    for text in blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(text)
        to_settings(jtrain.load_config(tmp_path / "config.yaml"))


@EACH_PAGE
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
