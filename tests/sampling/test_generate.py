import itertools

import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support
from support import chat, flags, write_jsonl

from jtrain.data.tokenizer import byte_tokenizer
from jtrain.jobs.model import folder_model
from jtrain.main import main
from jtrain.sampling import sampler
from jtrain.sampling.sampler import Sampler, Sampling


def test_greedy_tokens_are_the_references_and_known_to_the_tokenizer(tmp_path):
    folder = support.write_model(tmp_path, tie_word_embeddings=False)
    tensors = support.read_tensors(folder)
    tensors["lm_head.weight"][259:] *= 10
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    model = folder_model(str(folder), {})
    layout = model.local_layout()
    generator, weights = Sampler(model.spec, layout, np.dtype("float32"), 259), model.load(layout)
    prompt = np.random.default_rng(0).integers(0, 256, 70).tolist()  # more than one chunk
    tokens = list(generator.continuation(weights, prompt, (), Sampling(20)))
    expected = numpy_model.logits(folder, prompt + tokens)[69:-1]
    assert tokens == expected[:, :259].argmax(1).tolist() != expected.argmax(1).tolist()
    assert list(generator.continuation(weights, prompt, {tokens[5]}, Sampling(20))) == tokens[: tokens.index(tokens[5])]


def test_the_cache_grows_with_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "_FIRST_ROOM", 2)
    monkeypatch.setattr(sampler, "_CAPACITY_MULTIPLE", 64)
    folder = support.write_model(tmp_path, tie_word_embeddings=False, max_position_embeddings=2**31 - 1)
    model = folder_model(str(folder), {})
    layout = model.local_layout()
    generator, prompt = Sampler(model.spec, layout, np.dtype("float32"), 259), list(range(60))
    tokens = list(itertools.islice(generator.continuation(model.load(layout), prompt, (), Sampling(10**12)), 12))
    assert tokens == numpy_model.logits(folder, prompt + tokens)[59:-1, :259].argmax(1).tolist()


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, [1, 5, 1, 3]), (0.5, 1, [1, 25, 1, 9]), (1, 0.6, [0, 5, 0, 3]), (1, 0.01, [0, 1, 0, 0])],
)
def test_sampling_follows_the_distribution(temperature, top_p, expected):
    sampling, random = Sampling(1, temperature, top_p), np.random.default_rng(0)
    counts = np.bincount([sampling.choose(np.log([0.1, 0.5, 0.1, 0.3]), random) for _ in range(4000)], minlength=4)
    np.testing.assert_allclose(counts / 4000, np.divide(expected, sum(expected)), atol=0.025)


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
