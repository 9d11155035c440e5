import numpy as np
import pytest
import support
from support import chat, write_jsonl

from jtrain import UserError
from jtrain.data.given_records import as_path
from jtrain.data.prompts import PromptReader
from jtrain.data.readers import Record
from jtrain.data.record_forms import Columns
from jtrain.data.tokenizer import byte_tokenizer

TOKENIZER = byte_tokenizer()
ASKED = "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
QUESTION = chat("Q")["messages"]


def read(record, tokenizer=TOKENIZER, **options):
    (prompt,) = PromptReader(tokenizer, 1000, **options).read([Record("here", record)])
    return prompt


@pytest.mark.parametrize(
    ("record", "written", "reference"),
    [
        (chat("Q", "A"), QUESTION, "A"),
        (chat("Q"), QUESTION, None),
        (chat("Q", ""), QUESTION, None),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, QUESTION, "A"),
        ({"prompt": QUESTION, "completion": [{"role": "assistant", "content": "A"}]}, QUESTION, "A"),
        ({"prompt": QUESTION}, QUESTION, None),
        ({"Question": "Q", "Answer": "A", "label": True}, "Q", "A"),
        ({"Question": "Q", "Answer": "A", "label": False}, "Q", None),
        ({"messages": [*QUESTION, {"role": "assistant", "content": "A", "weight": 0}]}, QUESTION, None),
        ({"instruction": "Q", "input": "", "output": "A"}, "Q", "A"),
        ({"prompt": "Q", "completion": None}, "Q", None),
        ({"prompt": "Q", "chosen": "A", "rejected": "B"}, "Q", "A"),
        *(({name: "Q"}, "Q", None) for name in ("prompt", "question", "instruction", "problem")),
    ],
)
def test_each_form_gives_the_same_prompt(record, written, reference):
    prompt = read(record)
    assert (TOKENIZER.decode(prompt.ids), prompt.written, prompt.reference) == (ASKED, written, reference)


def test_named_columns_text_and_token_ids():
    assert read({"a": "Q", "b": "A"}, columns=Columns("a", "b")).reference == "A"
    assert read({"a": "Q", "label": "false"}, columns=Columns("a", "label")).reference == "false"
    for columns in (Columns("a", "b"), Columns("a")):
        assert TOKENIZER.decode(read({"a": "Q"}, columns=columns).ids) == ASKED
    for record, options in (
        ({"text": "Q", "prompt": "as in training, unused"}, {}),
        ({"prompt": "Q", "completion": "A"}, {"is_raw": True}),
    ):
        assert read(record, **options).ids == TOKENIZER.encode("Q")
    ids = TOKENIZER.encode("ab-cd<|im_end|>\n")
    prompt = read({"input_ids": ids, "labels": [-100, ids[1], -100, *ids[3:]]})
    assert (prompt.ids, prompt.reference, prompt.is_chat) == (ids[:3], "cd", True) and read(
        {"input_ids": ids}
    ).ids == ids


def test_a_prompt_is_what_training_saw_before_the_last_reply(tmp_path):
    template = (
        "{{ day }}{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
        "{% for call in m.tool_calls or [] %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    tokenizer = byte_tokenizer(template)
    whole = support.tool_use({"city": "Oslo"}) | {"chat_template_kwargs": {"day": "Monday"}}
    call = '<call>{"name": "weather", "arguments": {"city": "Oslo"}}</call>'
    for record, reply in ((whole, "No."), (whole | {"messages": whole["messages"][:2]}, call)):
        prompt = read(record, tokenizer)
        trained = support.corpus_of(write_jsonl(tmp_path / "one.jsonl", [record]), tokenizer).ids.tolist()
        assert prompt.reference == reply and trained == [*prompt.ids, *tokenizer.encode(f"{reply}<|im_end|>")]
        assert tokenizer.decode(prompt.ids).startswith('Monday[{"type": "function"')


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "id;prompt\r\n1;Q\r\n2;Q\r\n"),
        ("a.txt", "Q\r\n\r\nQ"),
        ("a.json", '[{"prompt": "Q"},\n{"prompt": "Q"}]'),
    ],
)
def test_files_of_prompts_alone(name, text, tmp_path):
    (tmp_path / name).write_bytes(text.encode("utf-16"))
    prompts = PromptReader(TOKENIZER, 1000).read_files([tmp_path / name], None)
    assert [TOKENIZER.decode(prompt.ids) for prompt in prompts] == [ASKED] * 2


@pytest.mark.parametrize(
    ("record", "cause"), [({"x": 1}, "no known form"), ({"prompt": ""}, "empty"), ({"prompt": "\ud83d"}, "surrogate")]
)
def test_a_bad_record_is_an_error_unless_skipped(record, cause):
    with pytest.raises(UserError, match=f"here: .*{cause}"):
        read(record)
    assert cause in read(record, skip_bad_records=True).error


def test_the_longest_prompt_leaves_room_for_one_token():
    assert [read({"text": "x" * length}).error is None for length in (999, 1000)] == [True, False]


def test_records_from_python_become_a_file():
    records = [{"prompt": "é", "n": np.int64(2), "gap": float("nan"), "ids": np.arange(2)}]
    path = as_path(iter(records), "train")
    assert support.read_jsonl(path) == [{"prompt": "é", "n": 2, "gap": None, "ids": [0, 1]}]
    assert as_path(records, "train") == path != as_path(records * 2, "train")
    for bad, cause in (
        ([], "no records"),
        (["text"], "Record 1 of train is a str"),
        ({"a": [1]}, "mapping"),
        (3, "int"),
    ):
        with pytest.raises(UserError, match=cause):
            as_path(bad, "train")


@pytest.mark.parametrize(
    ("record", "reference"),
    [
        ({"prompt": "Q", "answer": 12}, "12"),
        ({"prompt": [{"role": "user", "content": "Q"}], "solution": "A"}, "A"),
        ({"problem": "Q", "answer": "A", "solution": "long"}, "A"),
        ({"problem": "Q", "answer": "", "solution": "long"}, "long"),
        ({"question": "Q", "answer": [1, 2]}, None),
        ({"prompt": "Q", "code": "pass", "tests": [{"input": 1}]}, None),
        ({"prompt": "Q", "messages": [{"role": "user", "content": "other"}], "answer": {"x": 1}}, None),
    ],
)
def test_for_rewards_the_prompt_comes_first_and_other_fields_may_hold_anything(record, reference):
    tokenizer = byte_tokenizer("chatml")
    (prompt,) = PromptReader(tokenizer, 100, Columns(expected="prompts")).read([Record("here", record)])
    assert tokenizer.decode(prompt.ids) == "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"
    assert (prompt.reference, prompt.fields) == (reference, record)
