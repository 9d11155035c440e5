import dataclasses
import itertools

import jax
import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support

from jtrain.data.packing import Batch
from jtrain.jobs.source import folder_model
from jtrain.kernels.rounding import round_master
from jtrain.sampling import sampler as sampler_module
from jtrain.sampling.choice import Choice
from jtrain.sampling.programs import Decoded
from jtrain.sampling.scheduler import Request, Scheduler, packed_rows

KNOWN = 259
LENGTHS = [(1, 9), (70, 5), (13, 40), (2, 1), (130, 7), (64, 3), (65, 12), (31, 2), (5, 35)]
REQUESTS = [
    Request(np.random.default_rng(number).integers(0, 256, length).tolist(), new, seed=(number,))
    for number, (length, new) in enumerate(LENGTHS)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The rows that the tokenizer lacks would often win."""
    folder = support.write_model(tmp_path_factory.mktemp("model"), tie_word_embeddings=False)
    tensors = support.read_tensors(folder)
    tensors["lm_head.weight"][KNOWN:] *= 3
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def open_model(folder, overrides=()):
    model = folder_model(str(folder), dict(overrides))
    layout = model.local_layout()
    return model, model.sampler(layout), model.load(layout)


def run(sampler, weights, requests, choice=None, batch_size=None):
    completions = sampler.generate(weights, requests, choice or Choice(), batch_size)
    return sorted(completions, key=lambda completion: completion.number)


def assert_greedy(folder, requests, completions):
    assert len(completions) == len(requests)
    for request, completion in zip(requests, completions, strict=True):
        logits = numpy_model.logits(folder, [*request.prompt, *completion.ids])[len(request.prompt) - 1 : -1]
        assert completion.ids == logits[:, :KNOWN].argmax(1).tolist()
        assert (len(completion.ids), completion.finish_reason) == (request.max_new_tokens, "length")
        expected = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), completion.ids]
        np.testing.assert_allclose(completion.log_probs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("devices", "stage", "batch_size", "backend"), [(1, 0, 2, "xla"), (4, 3, 8, "xla"), (1, 0, 2, "pallas")]
)
def test_greedy_tokens_and_log_probs_are_the_references(devices, stage, batch_size, backend, folder, use_devices):
    use_devices(devices)
    _, sampler, weights = open_model(folder, {"sharding.zero_stage": stage, "kernels.attention": backend})
    assert_greedy(folder, REQUESTS, run(sampler, weights, REQUESTS, batch_size=batch_size))
    assert (numpy_model.logits(folder, REQUESTS[1].prompt).argmax(1) >= KNOWN).any()


def test_weights_that_do_not_fit_whole_are_gathered_in_each_step(folder, use_devices, monkeypatch):
    use_devices(4)
    monkeypatch.setattr(sampler_module, "_free_bytes", lambda layout: 0)
    _, sampler, weights = open_model(folder, {"sharding.zero_stage": 3})
    monkeypatch.setattr(sampler, "_cast", None)
    assert_greedy(folder, REQUESTS, run(sampler, weights, REQUESTS))


def test_a_sequence_ends_with_its_own_stop_token(folder):
    _, sampler, weights = open_model(folder)
    (free,) = run(sampler, weights, REQUESTS[2:3], batch_size=1)
    stop = free.ids[20]
    stopping = REQUESTS[2]._replace(stop_ids=[300, stop])
    stopped, other = run(sampler, weights, [stopping, REQUESTS[2]])
    assert (stopped.ids, stopped.finish_reason) == (free.ids[: free.ids.index(stop) + 1], "stop")
    assert other.ids == free.ids and list(sampler.stream(weights, stopping, Choice())) == stopped.ids[:-1]


def test_samples_depend_on_their_seeds_alone(folder, use_devices):
    requests = [request._replace(seed=(n, *request.seed)) for request in REQUESTS[:5] for n in range(3)]
    choice, answers = Choice.of(1.5, 0.9, 50), []
    for devices, batch_size in ((1, 1), (1, 4), (4, 8)):
        use_devices(devices)
        _, sampler, weights = open_model(folder)
        answers.append([completion.ids for completion in run(sampler, weights, requests, choice, batch_size)])
    assert answers[0] == answers[1] == answers[2]
    assert len({tuple(ids) for ids in answers[0][6:9]}) == 3 and max(map(max, answers[0])) < KNOWN
    assert run(sampler, weights, requests[7:8], choice, 8)[0].ids == answers[0][7]


@pytest.mark.parametrize("quantised", [False, True], ids=["lora", "qlora"])
def test_log_probs_of_samples_are_those_of_the_training_forward_pass(quantised, folder):
    model, sampler, weights = open_model(folder, {"lora.rank": 4, "lora.quantize_base": quantised})
    for name in model.spec.adapters:
        weights[name] = weights[name] + 0.05 * jax.random.normal(jax.random.key(0), weights[name].shape)
    requests = [REQUESTS[2]._replace(seed=(n,)) for n in range(3)]
    completions = run(sampler, weights, requests, Choice.of(1.0), batch_size=2)
    ids = np.array([[[*request.prompt, *each.ids] for request, each in zip(requests, completions, strict=True)]])
    batch = Batch(ids[..., :-1], np.indices(ids[..., :-1].shape)[-1], ids[..., 1:], None)
    expected = support.plain_log_probs(model.spec, weights, batch)[0, :, 12:]
    np.testing.assert_allclose([each.log_probs for each in completions], expected, atol=1e-4)


def test_master_weights_are_rounded_once_as_each_step_would(folder, monkeypatch):
    model, sampler, _ = open_model(folder, {"training.mixed_precision": "bf16"})
    masters = model.weights(model.local_layout().placed(model.spec.base))
    once = run(sampler, masters, REQUESTS[:1])
    monkeypatch.setattr(sampler_module, "_free_bytes", lambda layout: 0)
    _, ready, _ = sampler._readied(masters, 1 << 30)
    rounded = round_master(np.asarray(masters["lm_head.weight"]), jax.numpy.bfloat16)
    np.testing.assert_array_equal(ready["lm_head.weight"].astype(np.float32), rounded)
    np.testing.assert_allclose(once[0].log_probs[0], run(sampler, masters, REQUESTS[:1])[0].log_probs[0], atol=0.05)


def test_an_embedding_table_on_the_host(folder):
    _, sampler, weights = open_model(folder)
    weights["embed_tokens.weight"] = np.asarray(weights["embed_tokens.weight"])
    assert_greedy(folder, REQUESTS[:2], run(sampler, weights, REQUESTS[:2]))


def test_the_cache_of_a_lone_sequence_grows_with_the_answer(tmp_path, monkeypatch):
    monkeypatch.setattr(sampler_module, "_FIRST_ROOM", 2)
    folder = support.write_model(tmp_path, tie_word_embeddings=False, max_position_embeddings=2**31 - 1)
    _, sampler, weights = open_model(folder)
    prompt = list(range(250))
    tokens = list(itertools.islice(sampler.stream(weights, Request(prompt, 2**31 - 300), Choice()), 12))
    assert tokens == numpy_model.logits(folder, prompt + tokens)[249:-1, :KNOWN].argmax(1).tolist()


def test_the_batch_size_follows_the_free_memory(folder):
    _, sampler, _ = open_model(folder)
    slot = 2 * 2 * 2 * 1024 * 16 * 4  # keys and values, layers, heads, capacity, head size, fp32
    counts = [sampler._count_slots(1000, 1024, None, slots * slot) for slots in (0, 6, 20, 1000)]
    assert counts == [1, 4, 16, 32]
    assert (sampler._count_slots(3, 1024, None, 1000 * slot), sampler._count_slots(1000, 1024, 50, 0)) == (4, 50)


def test_a_prompt_is_prefilled_once_and_a_free_slot_is_refilled():
    first, second = Request([1, 2, 3], 5), Request([4, 5], 5)
    scheduler = Scheduler([first._replace(max_new_tokens=1), *[first] * 3, second, second], devices=1, slots=3)

    def advance(steps):
        decoded = Decoded(steps, np.full((steps, 3), 7), np.zeros((steps, 3)))
        return [each.number for each in scheduler.advance(decoded) if each.finish_reason]

    admission = scheduler.admit()
    assert admission.prefills == [[(0, [1, 2])]] and admission.sources_s.tolist() == [0, 0, 0]
    (row,) = packed_rows(admission, [4, 8], 3)
    assert [x.tolist() for x in row] == [[1, 2, 0, 0], [0, 1, 0, 0], [0, 0, 3, 3]]
    assert scheduler.enough_free == 1 and advance(1) == [0]
    assert scheduler.admit() == ([[]], None)  # the slot still has the prompt
    assert advance(4) == [1, 2]
    admission = scheduler.admit()
    assert admission.prefills == [[(1, [4])]] and admission.sources_s.tolist() == [0, 1, 1]
    assert sorted(advance(5)) == [3, 4, 5] and scheduler.is_done


def test_the_host_is_visited_once_for_many_tokens(folder):
    _, sampler, weights = open_model(folder)
    decode, calls = sampler.programs.decode, []
    sampler.programs = dataclasses.replace(sampler.programs)
    vars(sampler.programs)["decode"] = lambda *arguments: calls.append(1) or decode(*arguments)
    run(sampler, weights, [REQUESTS[2]] * 2)
    assert len(calls) == 2  # for 40 tokens
