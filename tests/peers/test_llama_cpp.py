"""GGUF exports in the real llama.cpp."""

import contextlib
import json
import shutil
import socket
import subprocess
import time
import urllib.request

import numpy as np
import peer
import pytest
import safetensors.numpy
import support
import tokenizers
import torch

import jtrain
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer, load_tokenizer
from jtrain.data.tokenizer_config import QWEN3_5_PATTERN
from jtrain.hf.gguf_tokenizer import TEKKEN_PATTERN
from jtrain.main import main

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 1e4}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
# llama.cpp needs keys and values of one size. Two key heads with three value heads each tell the two orders apart.
DELTA_NET = {"linear_key_head_dim": 16, "linear_num_value_heads": 6}
QWEN3_5, QWEN3_5_MOE = (support.FAMILIES[name] | DELTA_NET for name in ("qwen3_5", "qwen3_5_moe"))
MISTRAL = support.FAMILIES["mistral"] | {"sliding_window": 256}
MODELS = {
    "qwen2": ({}, "f16", 0.02),
    "qwen2 in q8_0": ({"tie_word_embeddings": False, "intermediate_size": 112}, "q8_0", 0.15),
    "qwen2 with yarn": ({"rope_parameters": support.YARN}, "f16", 0.02),
    "qwen3": ({"model_type": "qwen3", "head_dim": 32, "rope_parameters": LINEAR_ROPE}, "f16", 0.02),
    "llama": ({"model_type": "llama", "attention_bias": True, "rope_parameters": LLAMA3_ROPE}, "f16", 0.02),
    "mistral": (MISTRAL, "f16", 0.02),
    "ministral": (
        MISTRAL
        | {"model_type": "ministral", "head_dim": 32, "layer_types": ["full_attention", "sliding_attention"]}
        | {"rope_parameters": support.YARN | {"attention_factor": 0.8}},
        "f16",
        0.02,
    ),
    "qwen3_moe": (support.FAMILIES["qwen3_moe"], "f16", 0.02),
    "qwen3_5": (QWEN3_5 | {"multimodal": True}, "f16", 0.02),
    "qwen3_5 with yarn": (QWEN3_5 | {"rope_parameters": support.YARN | {"partial_rotary_factor": 0.5}}, "f16", 0.02),
    "qwen3_5_moe": (QWEN3_5_MOE, "f16", 0.02),
    # Every expert is used, or q8_0's error would change which are.
    "qwen3_5_moe in q8_0": (QWEN3_5_MOE | {"num_experts": 2, "moe_intermediate_size": 48}, "q8_0", 0.15),
}
"""Changes to `support.QWEN2`, the type of the file, and how far a log-probability may be off."""
TEXTS = [
    "Hello, world! It's 2026.",
    "def f(x):\n\t  return x**12345\r\n\n",
    "你好，世界 🙂 naïve",
    "<|im_start|>user\n<tool_call>a<|im_end|>",
]
MORE_TEXTS = ["the theme of HTTPServer's camelCase:\n// there, then        here", "हिन्दी में नमस्ते"]
"""The last has combining marks, at which llama.cpp's tekken splits a word."""
UNSEEN = "Zoë’s ☃ weather"


@contextlib.contextmanager
def serving(folder):
    assert shutil.which("llama-server"), "needs llama.cpp, which `make test-peers` installs"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", folder / "model.gguf", "--host", "127.0.0.1", "--port", str(port), "-c", "512"]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(path, **body):
        return json.load(
            opener.open(f"http://127.0.0.1:{port}/{path}", json.dumps(body).encode() if body else None, 120)
        )

    with subprocess.Popen([*command, "--jinja", "--threads", "2"]) as server:
        try:
            for _ in range(300):
                assert server.poll() is None
                with contextlib.suppress(OSError):
                    ask("health")
                    break
                time.sleep(0.2)
            yield ask
        finally:
            server.kill()


def export(run, destination, *arguments):
    assert main(["export", str(run), str(destination), "--format=gguf", *arguments]) == 0
    return destination


def test_a_tuned_smollm_answers_as_it_does_here_and_stops(tmp_path, capsys):
    config = jtrain.load_config("quickstart")
    config.data.val = str(support.write_jsonl(tmp_path / "val.jsonl", [support.chat("Hi", "Hello")]))
    config.data.seq_len, config.tracking.sample_prompts = 192, []
    config.training.update(output_dir=str(tmp_path / "run"), max_steps=4)
    jtrain.fit(config)
    prompt = "How do I make a string upper case?"
    capsys.readouterr()
    assert main(["generate", str(tmp_path / "run"), f"--prompt={prompt}", "--max-new-tokens=20"]) == 0
    ours = capsys.readouterr().out.removesuffix("\n")
    with serving(export(tmp_path / "run", tmp_path / "f16")) as ask:
        turns = [{"role": "user", "content": prompt}]
        reply = ask("v1/chat/completions", messages=turns, temperature=0, max_tokens=400)
    assert reply["usage"]["completion_tokens"] > 20 and reply["choices"][0]["finish_reason"] == "stop"
    assert len(ours) > 40 and reply["choices"][0]["message"]["content"].startswith(ours)


@pytest.mark.parametrize("case", MODELS)
def test_each_family_gives_transformers_probabilities(case, tmp_path):
    changes, dtype, tolerance = MODELS[case]
    model = peer.write_model(tmp_path / "model", **changes)
    # In a long text, some token has two experts so nearly tied that f16's rounding decides between them.
    ids = np.random.default_rng(0).integers(256, size=12 if "num_experts" in changes else 200).tolist()
    with serving(export(model, tmp_path / "gguf", f"--dtype={dtype}")) as ask:
        # Only letters may be chosen: llama.cpp holds back a byte that is not yet a whole character.
        reply = ask("completion", prompt=ids, n_predict=1, n_probs=20, grammar="root ::= [a-z]")
    theirs = {entry["id"]: entry["logprob"] for entry in reply["completion_probabilities"][0]["top_logprobs"]}
    expected = torch.tensor(peer.logits(peer.load(model), ids)[-1]).log_softmax(0).numpy()
    np.testing.assert_allclose(list(theirs.values()), expected[list(theirs)], atol=tolerance)


@pytest.mark.parametrize(
    ("case", "prompt"),
    [("mistral", "One two"), ("qwen3_moe", "One two"), ("qwen3_5", "One two"), ("qwen3_5_moe", "def f(x):")],
)
def test_each_family_continues_a_text_as_it_does_here(case, prompt, tmp_path):
    """After these prompts, no choice of a token or an expert is close enough for rounding to decide it."""
    model = peer.write_model(tmp_path / "model", **MODELS[case][0] | {"tie_word_embeddings": False})
    tensors = support.read_tensors(model)
    tensors["lm_head.weight"][94:] = 0  # all but printable ASCII: the server fails on an answer that is not UTF-8
    safetensors.numpy.save_file(tensors, model / "model.safetensors", metadata={"format": "pt"})
    answers = tmp_path / "out.jsonl"
    files = [f"--prompts={support.write_jsonl(tmp_path / 'in.jsonl', [{'prompt': prompt}])}", f"--output={answers}"]
    assert main(["generate", str(model), *files, "--raw", "--max-new-tokens=6"]) == 0
    ours = support.read_jsonl(answers)[0]["generated_ids"]
    with serving(export(model, tmp_path / "gguf")) as ask:
        reply = ask("completion", prompt=prompt, n_predict=6, temperature=0, return_tokens=True)
    assert reply["tokens"] == ours and len(set(ours)) > 2


def test_qwens_tokenizer_gives_the_same_ids(data, tmp_path):
    source = support.shared("models/qwen2.5-0.5b")
    model = support.write_model(tmp_path / "model", vocab_size=151936)
    run = jtrain.fit(support.make_config(model, data, tmp_path / "run", data__tokenizer=source, training__max_steps=1))
    lines = support.shared("data/gsm8k-test.jsonl").read_text().splitlines()[:200]
    tokenizer = load_tokenizer(source)
    with serving(export(run.output_dir, tmp_path / "gguf")) as ask:
        for text in (*TEXTS, *(" ".join(json.loads(line).values()) for line in lines)):
            assert ask("tokenize", content=text, add_special=True)["tokens"] == tokenizer.encode(text)


def train(backend, **options):
    """Until each word of the texts is one token, so that any other split of them shows."""
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False, **options)
    backend.train_from_iterator([*TEXTS, *MORE_TEXTS] * 2, trainer)


def assert_same_ids(backend, texts, folder, templates):
    backend.add_special_tokens(["<s>", "</s>", "<|im_start|>", "<|im_end|>"])
    backend.add_tokens([tokenizers.AddedToken("<tool_call>", normalized=False)])
    bos = backend.token_to_id("<s>")
    backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    model = support.write_family(folder / "model", "mistral", vocab_size=backend.get_vocab_size() + 3)
    (model / "chat_template.jinja").unlink(missing_ok=True)
    Tokenizer(backend.to_str(), {"bos_token": "<s>", "eos_token": "</s>"}, "", templates).save(model)
    with serving(export(model, folder / "gguf")) as ask:
        for text in texts:
            assert ask("tokenize", content=text, add_special=True)["tokens"] == backend.encode(text).ids, text
        assert ask("detokenize", tokens=backend.encode(UNSEEN).ids[1:])["content"].lstrip() == UNSEEN


@pytest.mark.parametrize(
    ("pattern", "texts"), [(QWEN3_5_PATTERN, MORE_TEXTS), (TEKKEN_PATTERN, MORE_TEXTS[:-1])], ids=["qwen3_5", "tekken"]
)
def test_a_byte_level_tokenizer_gives_the_same_ids(pattern, texts, tmp_path):
    steps, backend = tokenizers.pre_tokenizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    words = steps.Split(tokenizers.Regex(pattern), "isolated")
    backend.pre_tokenizer = steps.Sequence([words, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    backend.decoder = tokenizers.decoders.ByteLevel()
    train(backend, initial_alphabet=steps.ByteLevel.alphabet())
    assert_same_ids(backend, [*TEXTS, *texts, UNSEEN], tmp_path, {})


@pytest.mark.parametrize("form", ["normalizer", "metaspace", "metaspace for chat"])
def test_a_sentencepiece_tokenizer_gives_the_same_ids(form, tmp_path):
    normalizers, backend = tokenizers.normalizers, tokenizers.Tokenizer(tokenizers.models.BPE())
    if form == "normalizer":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    train(backend, max_token_length=6)
    learnt = json.loads(backend.to_str())["model"]
    # The ids say nothing of the merges' order.
    pieces = [*(f"<0x{byte:02X}>" for byte in range(256)), *sorted(learnt["vocab"])]
    vocabulary, merges = {text: number for number, text in enumerate(pieces)}, list(map(tuple, learnt["merges"]))
    backend.model = tokenizers.models.BPE(vocabulary, merges, byte_fallback=True)

    random, letters = np.random.default_rng(0), list("".join(TEXTS[:2] + MORE_TEXTS))
    plain = [*TEXTS[:3], *MORE_TEXTS, UNSEEN, *("a" + "".join(random.choice(letters, 200)) for _ in range(20))]
    chats = [TEXTS[3], *(f"<|im_start|> {text}<|im_end|>{text}" for text in plain)]
    spaced = [f" {text}" for text in plain]
    texts = {"normalizer": plain + chats + spaced, "metaspace": plain, "metaspace for chat": chats + spaced}[form]
    assert_same_ids(backend, texts, tmp_path, byte_tokenizer().templates if "chat" in form else {})
