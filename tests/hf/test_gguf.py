"""What can be checked of a GGUF export without llama.cpp."""

import dataclasses
import json

import gguf
import jax.numpy as jnp
import numpy as np
import pytest
import support
import tokenizers

import jtrain
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer
from jtrain.hf.gguf import Vocabulary, modelfile, require_supported, write_gguf
from jtrain.main import main
from jtrain.models.architecture import parse_architecture

SAME_SIZES = {"linear_key_head_dim": 16}
HYBRID, MOE = support.FAMILIES["qwen3_5"] | SAME_SIZES, support.FAMILIES["qwen3_moe"]
LINEAR, FULL = "linear_attention", "full_attention"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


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


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"head_dim": 32}, "hidden_size"),
        ({"rope_parameters": LLAMA3_ROPE}, "Llama 3's RoPE"),
        ({"rope_parameters": support.YARN | {"beta_fast": 16}}, "beta_fast"),
        ({"rope_parameters": support.YARN | {"beta_slow": 2}}, "beta_slow"),
        ({"rope_parameters": support.YARN | {"truncate": False}}, "truncate"),
        ({"rope_parameters": support.YARN | {"original_max_position_embeddings": 64.5}}, "original_max_position"),
        ({"model_type": "qwen3", "attention_bias": True}, "attention_bias"),
        (HYBRID | {"attention_bias": True}, "attention_bias"),
        (HYBRID | {"layer_types": [LINEAR, FULL, FULL, LINEAR]}, "layer_types"),
        (HYBRID | {"layer_types": [FULL, LINEAR] * 2}, "layer_types"),
        (HYBRID | {"layer_types": [LINEAR] * 4}, "layer_types"),
        (HYBRID | {"layer_types": [FULL] * 4}, "layer_types"),
        (HYBRID | {"linear_key_head_dim": 8}, "linear_key_head_dim"),
        (MOE | {"attention_bias": True}, "attention_bias"),
        (MOE | {"mlp_only_layers": [0]}, "mlp_only_layers"),
        (MOE | {"mlp_only_layers": [0, 1]}, "mlp_only_layers"),
        (MOE | {"decoder_sparse_step": 2}, "decoder_sparse_step"),
        (MOE | {"norm_topk_prob": False}, "norm_topk_prob"),
        (MOE | {"num_experts": 513}, "num_experts"),
    ],
)
def test_what_llama_cpp_would_compute_differently_is_refused_by_name(changes, named):
    with pytest.raises(jtrain.UserError, match=f"{named}.*Use --format=hf"):
        require_supported(parse_architecture(support.QWEN2 | changes, "config.json"))


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "qwen3.5-0.8b", "qwen3.5-27b", "qwen3.5-35b-a3b"])
def test_released_models_are_not_refused(name):
    require_supported(parse_architecture(json.loads(support.shared(f"models/{name}/config.json").read_text()), name))


def written(folder, changes, tensors, file_type="f16"):
    arch, shapes = parse_architecture(support.QWEN2 | changes, ""), {name: x.shape for name, x in tensors.items()}
    vocabulary = Vocabulary(byte_tokenizer(), arch.vocab_size, [258])
    write_gguf(folder / "model.gguf", "m", arch, vocabulary, shapes, tensors.items(), file_type)
    return gguf.GGUFReader(folder / "model.gguf")


@pytest.mark.parametrize(("window", "length"), [(7, 7), (4096, 4096), (None, 4096)])
def test_a_sliding_window_becomes_the_context_length(window, length, tmp_path, capsys):
    file = written(tmp_path, {"model_type": "mistral", "sliding_window": window}, {})
    assert file.get_field("llama.context_length").contents() == length
    assert ("ignores this model's sliding window" in capsys.readouterr().err) == (length < 4096)


def test_q8_0_takes_the_experts_and_spares_what_is_sensitive(tmp_path):
    shapes = {
        "mlp.experts.gate_up_proj": (8, 96, 64),
        "mlp.experts.down_proj": (8, 64, 48),
        "mlp.gate.weight": (8, 64),
        "mlp.shared_expert_gate.weight": (1, 64),
        "linear_attn.conv1d.weight": (128, 1, 4),
        "linear_attn.in_proj_a.weight": (4, 64),
        "input_layernorm.weight": (64,),
    }
    tensors = {f"model.layers.0.{name}": np.full(shape, 2**-10, jnp.bfloat16) for name, shape in shapes.items()}
    file = written(tmp_path, support.FAMILIES["qwen3_5_moe"] | SAME_SIZES, tensors, "q8_0")
    assert {tensor.name.split(".")[2]: tensor.tensor_type.name for tensor in file.tensors} == {
        **dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], "Q8_0"),
        "ffn_down_exps": "F16",
        **dict.fromkeys(["ffn_gate_inp", "ffn_gate_inp_shexp", "ssm_conv1d", "ssm_alpha", "attn_norm"], "F32"),
    }
    np.testing.assert_array_equal(file.tensors[-1].data, 1 + 2**-10)  # which bf16 cannot hold


def sentencepiece(pieces=("aa",), byte_count=256, **metaspace):
    texts = [*(f"<0x{byte:02X}>" for byte in range(byte_count)), "</s>", "a", "b", *pieces]
    model = tokenizers.models.BPE({text: number for number, text in enumerate(texts)}, [("a", "a")], byte_fallback=True)
    backend = tokenizers.Tokenizer(model)
    if metaspace:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(**metaspace)
    else:
        steps = tokenizers.normalizers
        backend.normalizer = steps.Sequence([steps.Prepend("▁"), steps.Replace(" ", "▁")])
    return backend


def vocabulary_of(backend):
    return Vocabulary(Tokenizer(backend.to_str(), {}, "", {}), 272, [0])


def test_a_sentencepiece_tokenizer_that_llama_cpp_would_not_follow_is_refused():
    with_added = sentencepiece()
    with_added.add_tokens([tokenizers.AddedToken("<new>", normalized=True)])
    for backend, reason in [
        (sentencepiece(["aa", "aab"]), "would join 'aa' and 'b'"),
        (sentencepiece(byte_count=255), "this is another"),
        (sentencepiece(split=True), "this is another"),
        (with_added, "<new> is normalized"),
    ]:
        with pytest.raises(jtrain.UserError, match=reason):
            vocabulary_of(backend)


@pytest.mark.parametrize("scheme", [None, "never", "first", "always"])
def test_a_space_that_llama_cpp_places_differently_is_warned_of(scheme, capsys):
    vocabulary_of(sentencepiece(prepend_scheme=scheme, split=False) if scheme else sentencepiece())
    assert ("cannot place spaces" in capsys.readouterr().err) == (scheme in ("first", "always"))


def test_a_templates_text_cannot_break_out_of_the_modelfile():
    turn = '{% raw %}"""\nPARAMETER {{ .x }}\\{% endraw %}{{ m.content }}<|im_end|>'
    tokenizer = byte_tokenizer("{% for m in messages %}" + turn + "{% endfor %}")
    _, template, stop = modelfile("m.gguf", tokenizer, [258], is_chat=True).splitlines()
    assert template.count('"""') == 2 and r'{{ "\x22\x22\x22\nPARAMETER {{ .x }}\x5c" }}' in template
    assert stop == 'PARAMETER stop "<|im_end|>"'
