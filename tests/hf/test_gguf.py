"""What can be checked of a GGUF export without llama.cpp."""

import dataclasses

import gguf
import numpy as np
import pytest
import support
import tokenizers

import jtrain
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer
from jtrain.hf.gguf import Vocabulary, modelfile, require_supported, write_gguf
from jtrain.main import main
from jtrain.models.architecture import parse_architecture


@pytest.mark.slow
def test_an_adapter_is_merged_as_for_transformers(one_device_run, tmp_path):
    run = one_device_run("qlora").training.output_dir
    assert main(["export", run, str(tmp_path / "hf"), "--merge", "--dtype=float32", "--val-rows=0"]) == 0
    assert main(["export", run, str(tmp_path / "gguf"), "--format=gguf", "--dtype=q8_0"]) == 0
    merged, file = support.read_tensors(tmp_path / "hf"), gguf.GGUFReader(tmp_path / "gguf/model.gguf")
    stored = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in file.tensors}
    assert len(stored) == len(merged)
    np.testing.assert_allclose(
        stored["blk.1.ffn_down.weight"], merged["model.layers.1.mlp.down_proj.weight"], atol=2e-3
    )
    np.testing.assert_array_equal(stored["blk.0.attn_k.bias"], merged["model.layers.0.self_attn.k_proj.bias"])
    assert "<|im_start|>" in file.get_field("tokenizer.chat_template").contents()
    assert (tmp_path / "gguf/Modelfile").read_text().startswith("FROM ./model.gguf\nTEMPLATE ")


@pytest.mark.parametrize("flags", ["--dtype=q8_0", "--format=gguf --dtype=bfloat16", "--format=gguf --val-rows=1"])
def test_flags_of_the_other_format_are_refused(flags, tmp_path, capsys):
    assert main(["export", "run", str(tmp_path / "out"), *flags.split()]) == 2
    assert flags.split()[-1].partition("=")[0] in capsys.readouterr().err


def test_a_tokenizer_that_llama_cpp_would_split_differently_is_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "aa": 1, "</s>": 2}, [("a", "a")]))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.Whitespace(), tokenizers.decoders.ByteLevel()
    with pytest.raises(jtrain.UserError, match="this is another"):
        Vocabulary(Tokenizer(backend.to_str(), {}, "", {}), 3, [2])


def test_a_family_or_a_tensor_that_llama_cpp_does_not_know_is_refused(tmp_path):
    arch = parse_architecture(support.QWEN2, "config.json")
    with pytest.raises(jtrain.UserError, match="model of type novel"):
        require_supported(dataclasses.replace(arch, family="novel"))

    vocabulary, name = Vocabulary(byte_tokenizer(), arch.vocab_size, [258]), "model.layers.0.novel.weight"
    with pytest.raises(jtrain.UserError, match=f"no place for the tensor {name}"):
        write_gguf(tmp_path / "model.gguf", "m", arch, vocabulary, {name: (4,)}, [(name, np.ones(4))], "f16")
    assert not list(tmp_path.iterdir())


def test_a_templates_text_cannot_break_out_of_the_modelfile():
    turn = '{% raw %}"""\nPARAMETER {{ .x }}\\{% endraw %}{{ m.content }}<|im_end|>'
    tokenizer = byte_tokenizer("{% for m in messages %}" + turn + "{% endfor %}")
    _, template, stop = modelfile("m.gguf", tokenizer, [258], is_chat=True).splitlines()
    assert template.count('"""') == 2 and r'{{ "\x22\x22\x22\nPARAMETER {{ .x }}\x5c" }}' in template
    assert stop == 'PARAMETER stop "<|im_end|>"'
