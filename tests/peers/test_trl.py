"""Our targets against those of TRL's `SFTTrainer`."""

import json
from pathlib import Path

import datasets
import peer
import pytest
import support
import transformers
import trl
from support import chat

from jtrain.data.chat_turns import ChatOptions
from jtrain.data.tokenizer import load_tokenizer

TURNS = chat("Où est le café ?", "Là-bas.\n", "And the pier?", "It is closed today: 🙂")["messages"]
SYSTEM = [{"role": "system", "content": "Be brief."}]
CALLS = support.tool_use({"city": "Oslo"})
FORMS = {
    "messages": [{"messages": turns} for turns in (TURNS[:2], TURNS, SYSTEM + TURNS)],
    "conversational prompt and completion": [
        {"prompt": turns[:-1], "completion": turns[-1:]} for turns in (TURNS[:2], TURNS, SYSTEM + TURNS)
    ],
    "prompt and completion": [{"prompt": "The sky is", "completion": " blue."}, {"prompt": "2+2=", "completion": "4"}],
    "tools": [CALLS | {"tools": json.dumps(CALLS["tools"])}],
}


def theirs(records, tokenizer, folder, **options):
    """The ids and labels of each record, as the trainer's collator gives them to the model."""
    config = transformers.Qwen2Config(**{k: v for k, v in support.QWEN2.items() if k != "model_type"})
    arguments = trl.SFTConfig(folder, use_cpu=True, bf16=False, report_to="none", **options)
    model, dataset = transformers.Qwen2ForCausalLM(config), datasets.Dataset.from_list(records)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=dataset, processing_class=tokenizer)
    batches = (trainer.data_collator([record]) for record in trainer.train_dataset)
    return [(batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) for batch in batches]


@pytest.mark.parametrize(
    ("family", "form", "train_on"),
    [
        *(("smollm2", form, train_on) for form in FORMS if form != "tools" for train_on in ("assistant", "all")),
        *(("qwen2.5", form, "assistant") for form in ("messages", "tools")),
        *(("qwen3", form, "assistant") for form in ("messages", "conversational prompt and completion")),
    ],
)
def test_targets_equal_the_sft_trainers(family, form, train_on, tmp_path):
    folder = Path(peer.smol_folder()) if family == "smollm2" else support.shared("models/qwen2.5-0.5b")
    tokenizer, records = transformers.AutoTokenizer.from_pretrained(folder), FORMS[form]
    if family == "qwen3":
        # For assistant_only_loss, TRL swaps in a template of its own, which gives every turn a block of reasoning.
        name = "qwen3_training.jinja" if form == "messages" else "qwen3.jinja"
        tokenizer.chat_template = (Path(trl.__file__).with_name("chat_templates") / name).read_text()
    loss = "completion_only_loss" if "prompt" in form else "assistant_only_loss"
    template = "none" if form == "prompt and completion" else tokenizer.chat_template  # TRL uses none on two texts
    ours = load_tokenizer(folder, template)
    end, newline = ours.encode("<|im_end|>\n")
    expected = theirs(records, tokenizer, tmp_path, **{loss: train_on == "assistant"})
    for number, (record, (ids, labels)) in enumerate(zip(records, expected, strict=True)):
        path = support.write_jsonl(tmp_path / f"{number}.jsonl", [record])
        corpus = support.corpus_of(path, ours, chat=ChatOptions(train_on))
        is_target = [at > 0 and label != -100 for at, label in enumerate(labels)]
        for at in range(1, len(ids)) if train_on == "assistant" else ():
            is_target[at] &= ids[at - 1 : at + 1] != [end, newline]
        length = len(corpus.ids)
        assert corpus.ids.tolist() == ids[:length] and any(is_target)
        assert corpus.is_target.tolist() + [False] * (len(ids) - length) == is_target
