"""The sampler against transformers on SmolLM2, and TRL's reward functions and pandas' tables in the Python API."""

import functools
from pathlib import Path

import datasets
import numpy as np
import pandas
import peer
import peft
import pytest
import support
import torch
import transformers
import trl.rewards

import jtrain
from jtrain.jobs.answers import Loaded
from jtrain.jobs.source import folder_model
from jtrain.sampling.choice import Choice

NEW_TOKENS = 16
SAMPLE = support.read_jsonl(support.ROOT / "jtrain/data/sample/train.jsonl")
# From one short question to a long one of several, and some whose answers stop early.
QUESTIONS = [" ".join(each["messages"][0]["content"] for each in SAMPLE[n : n + 1 + n % 5]) for n in range(28)]
QUESTIONS += ["Hi", "What is the capital of France?", "What is 2+2?", "Say yes."]


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(peer.SMOL, dtype=torch.float32)
    config = peft.LoraConfig(
        r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
    )
    peft.get_peft_model(model, config).save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


@functools.cache
def reference(folder):
    """Each answer's tokens and their log-probabilities."""
    tokenizer, chats = peer.smol_tokenizer(), [support.chat(question)["messages"] for question in QUESTIONS]
    padding = {"padding": True, "tokenizer_kwargs": {"padding_side": "left"}, "return_tensors": "pt"}
    prompts, model = tokenizer.apply_chat_template(chats, add_generation_prompt=True, **padding), peer.load(folder)
    options = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**prompts, **options)
    log_probs = model.compute_transition_scores(output.sequences, output.logits, normalize_logits=True)
    rows = output.sequences[:, prompts["input_ids"].shape[1] :].tolist()
    answers = [row[: row.index(tokenizer.eos_token_id) + 1] if tokenizer.eos_token_id in row else row for row in rows]
    return answers, [own[: len(answer)].numpy() for answer, own in zip(answers, log_probs, strict=True)]


@pytest.mark.parametrize(("devices", "stage", "has_adapter"), [(1, 0, False), (4, 3, False), (4, 3, True)])
def test_greedy_answers_to_ragged_prompts_equal_transformers(devices, stage, has_adapter, use_devices, request):
    use_devices(devices)
    folder = request.getfixturevalue("adapter") if has_adapter else Path(peer.smol_folder())
    loaded = Loaded(folder_model(str(folder), {"sharding.zero_stage": stage, "generation.max_new_tokens": NEW_TOKENS}))
    answerer, generation = loaded.answerer, loaded.model.settings.generation
    requests = answerer.requests([answerer.text_prompt(text, answerer.reader()) for text in QUESTIONS], generation, 0)
    completions = sorted(
        answerer.sampler.generate(loaded.weights, requests, Choice(), 24), key=lambda each: each.number
    )
    answers, log_probs = reference(folder)
    assert [completion.ids for completion in completions] == answers
    np.testing.assert_allclose(
        [x for each in completions for x in each.log_probs], np.concatenate(log_probs), atol=1e-3
    )
    if has_adapter:
        assert answers != reference(Path(peer.smol_folder()))[0]
    else:
        assert {completion.finish_reason for completion in completions} == {"stop", "length"}


def test_trls_reward_functions_score_a_dataset_and_a_data_frame(base):
    rewards = [trl.rewards.think_format_reward, trl.rewards.get_soft_overlong_punishment(6, 4)]
    records = [support.chat(f"{n}?", "yes") | {"level": n or None} for n in range(3)]
    model, seen = jtrain.load(base), []

    def levels(level, completions):
        seen.append(level)
        return [1] * len(completions)

    for table in (datasets.Dataset.from_list(records), pandas.DataFrame(records)):
        metrics = model.evaluate(table, [*rewards, levels], max_new_tokens=4).metrics
        assert [(each["mean"], each["count"]) for each in metrics.values()] == [(0, 3), (-0.5, 3), (1, 3)]
        assert model.generate(table, max_new_tokens=4) == model.generate(["0?", "1?", "2?"], max_new_tokens=4)
    assert seen == [[None, 1, 2]] * 2
    with pytest.raises(jtrain.UserError, match="one split"):
        model.evaluate(datasets.DatasetDict(train=datasets.Dataset.from_list(records)))
