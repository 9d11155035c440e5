"""They stay out of the files that get published."""

import gguf
import pytest
import yaml
from support import flags

from jtrain.config.keys import to_settings
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.hf.export import model_usage, write_model_card
from jtrain.hf.gguf import modelfile
from jtrain.main import main
from jtrain.run.resume import resolved_config

HIDDEN = "\x1b[2J\x00\x7f\x85\u2028\u202e\u2066\ufeff\r\n---\n```|"


def is_printable(text):
    return text.replace("\n", "").isprintable()


def test_the_model_card_spells_them_out(make_config, tmp_path):
    config, odd = resolved_config(to_settings(make_config())), f"潮{HIDDEN}\udcff"
    config["model"] |= {"path": odd, "revision": odd}
    config["data"]["train"] = config["training"]["output_dir"] = odd
    write_model_card(tmp_path, config, {}, model_usage(), is_adapter=False, is_of_a_run=True)
    card = (tmp_path / "README.md").read_text(encoding="utf-8")
    _, header, body = card.split("---\n")
    assert is_printable(card) and is_printable(yaml.safe_load(header)["base_model"])
    assert body.count("```") == 2 and body.endswith(model_usage()) and r"# 潮\\x1b\[2J" in body
    assert all(line.replace(r"\|", "").count("|") == 3 for line in body.splitlines() if line.startswith("|"))


def test_the_modelfile_escapes_them():
    tokenizer = byte_tokenizer("{% for m in messages %}\u202e\x85\x7f潮{{ m.content }}<|im_end|>{% endfor %}")
    text = modelfile("m.gguf", tokenizer, tokenizer.encode("\x1b<|im_end|>"), is_chat=True)
    assert is_printable(text) and r'"\xe2\x80\xae\xc2\x85\x7f潮"' in text and text.count("PARAMETER") == 1


@pytest.mark.slow
def test_a_gguf_files_name_has_none(one_device_run, tmp_path):
    folder = tmp_path / "a\x1b\n\udcff"
    assert main(["export", one_device_run("qlora").training.output_dir, str(folder), "--format=gguf"]) == 0
    assert gguf.GGUFReader(folder / "model.gguf").get_field("general.name").contents() == r"a\x1b \udcff"


@pytest.mark.parametrize("flag", ["system=\udcff", "chat_template={{ '\udcff' }}", 'template_vars={a: "\\udcff"}'])
def test_text_that_is_not_unicode_does_not_enter_the_template(flag, make_config, capsys):
    assert main(["prepare", *flags(make_config()), f"--config.data.{flag}"]) == 2
    assert f"data.{flag.partition('=')[0]} is not Unicode" in capsys.readouterr().err
