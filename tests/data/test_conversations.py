"""Which tokens of a record are targets, as `jtrain prepare` shows them."""

import datetime
import json
import shutil

import pytest
import support
import tokenizers
from support import chat, write_jsonl

import jtrain
from jtrain.data import chat_template
from jtrain.data.chat_template import CHATML
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.errors import UserError
from jtrain.jobs import language
from jtrain.jobs.source import folder_model, trained_model
from jtrain.main import main
from jtrain.run.directory import RunDirectory


def chatml(turn, prompt="", opening=""):
    """A ChatML template with this expression for a message's text."""
    return (
        opening + "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}" + turn + "{{ '<|im_end|>\\n' }}"
        "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}" + prompt + "{% endif %}"
    )


PLAIN = "{{ m.content }}"
CUTS_REASONING = chatml("{{ m.content.split('</think>')[-1] }}", "{{ '<think>\\n' }}")
KEEPS_LAST_REASONING = chatml(
    "{% set own = m.content.rpartition('</think>') %}{% if m.role == 'assistant' and loop.last %}"
    "<think>{{ m.reasoning_content or own[0].replace('<think>', '') }}</think>{% endif %}{{ own[2] | trim }}",
    "{% if enable_thinking is false %}<think></think>{% endif %}",
)
ADDS_EMPTY_REASONING = chatml(
    "{% if m.role == 'assistant' and '</think>' not in m.content %}<think></think>{% endif %}" + PLAIN
)
MOVES_SYSTEM = (
    "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}[A]"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
)
NEEDS_TOOLS = chatml(
    PLAIN + "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}",
    opening="{% for tool in tools %}{{ tool.function.name }};{% endfor %}",
)
DATED = chatml(PLAIN, opening="{{ day or strftime_now('%Y-%m-%d') }}")
TOOL = {"type": "function", "function": {"name": "oven", "parameters": {}}}
CALL = {"name": "oven", "arguments": {"heat": "low"}}
REASONED = chat("2+2?", "<think>add</think>4", "3+3?", "<think>again</think>6")
CORRECTED = chat("Capital?", "Sydney", "No.", "Canberra")["messages"]


def message(role, content, **keys):
    return {"role": role, "content": content, **keys}


@pytest.fixture
def prepare(base, tmp_path, capsys):
    """Each example, with its targets in brackets and ChatML shortened. `prepare.said` is the standard error."""

    def prepare(*records, model=base, **keys):
        keys = {"train": write_jsonl(tmp_path / "data.jsonl", records)} | keys
        flags = [f"--config.data.{name}={value}" for name, value in keys.items()]
        status = main(["prepare", "--json", "--examples=50", f"--config.model.path={model}", *flags])
        printed, prepare.said = capsys.readouterr()
        if status:
            raise UserError(prepare.said)
        examples = json.loads(printed)["train"]["sources"][0]["examples"]
        texts = ("".join(f"⟦{p['text']}⟧" if p["is_target"] else p["text"] for p in e["parts"]) for e in examples)
        return [shortened(text) for text in texts]

    return prepare


def shortened(text):
    for role in ("system", "user", "assistant", "tool"):
        text = text.replace(f"<|im_start|>{role}\n", f"{role[0].upper()}:")
    return text.replace("<|im_end|>", "|").replace("\n", "")


@pytest.mark.parametrize(
    "flag",
    [
        *({name: value} for name in ("weight", "loss_weight", "loss_scale") for value in (0, 0.0, "0")),
        *({name: value} for name in ("train", "training", "loss", "Train") for value in (False, "false")),
        {"masked": True},
    ],
    ids=str,
)
def test_a_flagged_turn_is_context(flag, prepare):
    turns = [CORRECTED[0], CORRECTED[1] | flag, *CORRECTED[2:]]
    assert prepare({"messages": turns}) == ["U:Capital?|A:Sydney|U:No.|A:⟦Canberra|⟧"] and not prepare.said


@pytest.mark.parametrize(
    "reply",
    [
        message("assistant", [{"type": "text", "text": "Um. ", "train": False}, {"type": "text", "text": "Yes"}]),
        message("assistant", [{"type": "text", "value": "Um. "}, {"text": "Yes", "weight": 1}], weight=0),
        message("assistant", "Um. Yes", train_detail=[{"begin_offset": 4, "end_offset": 6, "train": True}]),
    ],
)
def test_a_flagged_part_is_context(reply, prepare):
    assert prepare({"messages": [message("user", "Um. "), reply]}) == ["U:Um. |A:Um. ⟦Yes|⟧"]


def test_a_flagged_part_is_found_in_text_that_the_template_has_changed(prepare):
    parts = [{"text": "<think>hm</think>\n", "train": False}, {"text": "Yes "}]
    assert prepare(chat("Q", parts), chat_template=KEEPS_LAST_REASONING) == ["U:Q|A:⟦<think>⟧hm</think>⟦Yes|⟧"]
    parts = [{"type": "reasoning", "value": "hm", "train": False}, {"type": "text", "value": "Yes"}]
    assert prepare(chat("Q", parts), chat_template=KEEPS_LAST_REASONING) == ["U:Q|A:⟦<think>⟧hm⟦</think>Yes|⟧"]


def test_a_flag_does_not_make_a_users_text_a_target(prepare):
    assert prepare({"messages": [message("user", "Q", train=True), message("assistant", "A")]}) == ["U:Q|A:⟦A|⟧"]
    assert "data.train_on" in prepare.said


def test_train_on(prepare):
    flagged = {"messages": [CORRECTED[0], CORRECTED[1] | {"weight": 0}, *CORRECTED[2:]]}
    assert prepare({"messages": CORRECTED}, train_on="last") == ["U:Capital?|A:Sydney|U:No.|A:⟦Canberra|⟧"]
    assert prepare(flagged, train_on="all") == ["<|im_start|>⟦userCapital?|A:⟧Sydney|⟦U:No.|A:Canberra|⟧"]
    assert prepare({"prompt": "ab", "completion": "c"}, train_on="all", chat_template="none") == ["a⟦bc<|endoftext|>⟧"]
    assert prepare(REASONED, train_on="all", chat_template=KEEPS_LAST_REASONING) == [
        "U:2+2?|A:⟦<think>add</think>4|⟧",
        "<|im_start|>⟦user2+2?|A:4|U:3+3?|A:<think>again</think>6|⟧",
    ]
    prepare({"text": "ab"}, train_on="last")
    assert "data.train_on has no effect" in prepare.said


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"prompt": CORRECTED[:3], "completion": CORRECTED[3:]}, "U:Capital?|A:Sydney|U:No.|A:⟦Canberra|⟧"),
        ({"prompt": CORRECTED[:3], "completion": "Canberra"}, "U:Capital?|A:Sydney|U:No.|A:⟦Canberra|⟧"),
        ({"instruction": "C", "output": "D", "history": [["A", "B"]], "system": "S"}, "S:S|U:A|A:⟦B|⟧U:C|A:⟦D|⟧"),
        ({"question": "Q", "context": ["one", "two"], "answer": "A"}, "U:Qonetwo|A:⟦A|⟧"),
        ({"system_prompt": "S", "question": "Q", "response": "A"}, "S:S|U:Q|A:⟦A|⟧"),
        ({"query": "Q", "response": '[{"role": "user"}]'}, 'U:Q|A:⟦[{"role": "user"}]|⟧'),
        ({"input_ids": [32, 33, 34, 35], "completion_mask": [0, 0, 1, 1]}, "AB⟦CD⟧"),
        ({"input_ids": [32, 33, 34], "assistant_masks": [False, True, False], "position_ids": [0, 1, 2]}, "A⟦B⟧"),
        ({"text": "ab<|endoftext|>"}, "a⟦b<|endoftext|>⟧"),
        (chat("Q", "A<|im_end|>"), "U:Q|A:⟦A|⟧"),
        (chat("Q", "A") | {"label": True, "id": 3, "source": "x", "images": []}, "U:Q|A:⟦A|⟧"),
        ({"messages": [message("assistant", "Hi"), *chat("Q", "A")["messages"]]}, "A:⟦Hi|⟧U:Q|A:⟦A|⟧"),
    ],
)
def test_a_record_means_what_its_trainer_means_by_it(record, expected, prepare):
    assert prepare(record) == [expected] and not prepare.said


@pytest.mark.parametrize(
    "turns",
    [
        [message("assistant", "Wait. ", function_call=CALL), message("function", "hot")],
        [message("assistant", "Wait. "), message("tool_call", json.dumps(CALL)), message("tool_response", "hot")],
        [
            message("assistant", [{"text": "Wait. "}, {"type": "tool_call", "value": json.dumps(CALL)}]),
            message("ipython", "hot"),
        ],
        [
            message("assistant", "Wait. ", tool_calls=[{"name": "oven", "parameters": {"heat": "low"}}]),
            message("tool", "hot", name="oven", tool_call_id="1"),
        ],
    ],
)
def test_tool_calls_in_each_trainers_spelling(turns, prepare):
    record = {"messages": [message("user", "Q"), *turns, message("assistant", "A")], "functions": [TOOL["function"]]}
    assert prepare(record, chat_template=NEEDS_TOOLS) == ['oven;U:Q|A:⟦Wait. oven{"heat": "low"}|⟧T:hot|A:⟦A|⟧']
    assert not prepare.said


def test_a_conversation_in_a_column_of_another_name(prepare):
    for turns in (CORRECTED[2:], json.dumps(CORRECTED[2:])):
        assert prepare({"talk": turns, "system": "S"}, input_column="talk") == ["S:S|U:No.|A:⟦Canberra|⟧"]


def test_what_must_not_train_is_left_out_and_counted(prepare):
    bad = {"prompt": "Q", "completion": "bad"}
    flagged = [bad | {"label": False}, bad | {"kto_tag": "False"}, bad | {"weight": 0}]
    flagged.append({"messages": [message("user", "Q"), message("assistant", "bad", train=False)]})
    empty = [chat("Q", ""), chat("Q", " \n"), chat("Q", "<think></think>")]
    assert prepare(*flagged, *empty, chat("Q", "", "R", "A")) == ["U:Q|A:|U:R|A:⟦A|⟧"]
    for count in ("4 records that are flagged", "3 records that are empty", "1 empty replies"):
        assert count in prepare.said


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("<image>?", "A") | {"images": ["a.png"]}, "has images"),
        ({"messages": [message("user", "Q", audio="a.wav"), message("assistant", "A")]}, "has audio"),
        ({"messages": [message("user", "Q"), message("assistant", "A", weight=0.5)]}, "weight=0.5"),
        ({"messages": [message("user", "Q"), message("assistant", "A", weight=1, train=False)]}, "another not to"),
        ({"messages": [message("user", "Q"), message("assistant", "A", thinking="hm")]}, "no place for .* reasoning"),
        ({"input_ids": [1, 2, 3, 4], "position_ids": [0, 1, 0, 1]}, "packed"),
        (chat("Q", "A") | {"chat_template_kwargs": {"messages": []}}, "cannot set"),
    ],
)
def test_a_meaning_that_cannot_be_honoured_is_an_error(record, cause, prepare):
    with pytest.raises(UserError, match=f"line 1: .*{cause}"):
        prepare(record)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ({"messages": CORRECTED[:3], "chosen": CORRECTED[3], "rejected": CORRECTED[1]}, ("messages", "chosen")),
        ({"prompt": CORRECTED[:3], "chosen": CORRECTED[3:], "rejected": CORRECTED[1:2]}, ("prompt", "chosen")),
    ],
)
def test_the_advice_on_a_preference_pair_trains_its_chosen_reply_alone(record, columns, prepare):
    with pytest.raises(UserError, match="data.input_column={} and data.output_column={}".format(*columns)):
        prepare(record)
    assert prepare(record, input_column=columns[0], output_column=columns[1])[0].endswith("Sydney|U:No.|A:⟦Canberra|⟧")


def test_every_key_without_effect_is_named(prepare):
    reply = message("assistant", [{"text": "A", "mood": "calm"}], rating=3)
    record = {"messages": [message("user", "Q", name="Ann"), reply], "score": 1, "chat_template_kwargs": {"tone": 1}}
    prepare(record | {"id": 1})
    assert all(f"{key} " in prepare.said for key in ("mood", "rating", "name", "score", "tone"))
    assert " id " not in prepare.said
    prepare(record, chat_template=chatml("{{ m.name }}" + PLAIN))
    assert "name (" not in prepare.said
    prepare({"text": "Lovely.", "label": "good"})
    assert "data.input_column=text and data.output_column=label" in prepare.said


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("chatml", ["U:2+2?|A:⟦<think>add</think>4|⟧U:3+3?|A:⟦<think>again</think>6|⟧"]),
        (ADDS_EMPTY_REASONING, ["U:2+2?|A:⟦<think>add</think>4|⟧U:3+3?|A:⟦<think>again</think>6|⟧"]),
        (KEEPS_LAST_REASONING, ["U:2+2?|A:⟦<think>add</think>4|⟧", "U:2+2?|A:4|U:3+3?|A:⟦<think>again</think>6|⟧"]),
        (CUTS_REASONING, ["U:2+2?|A:<think>⟦add</think>4|⟧", "U:2+2?|A:4|U:3+3?|A:<think>⟦again</think>6|⟧"]),
    ],
    ids=range(4),
)
def test_reasoning_is_a_target_after_the_history_of_generation(template, expected, prepare):
    assert prepare(REASONED, chat_template=template) == expected


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_in_a_field(key, prepare):
    record = {"messages": [message("user", "Q"), message("assistant", "A", **{key: "hm"})]}
    assert prepare(record, chat_template=KEEPS_LAST_REASONING) == ["U:Q|A:⟦<think>hm</think>A|⟧"]
    assert prepare(record, chat_template=CUTS_REASONING) == ["U:Q|A:<think>⟦hm</think>A|⟧"]


def test_replies_without_reasoning(prepare):
    record, off = chat("Q", "A", "R", "B"), "{enable_thinking: false}"
    assert prepare(record, chat_template=KEEPS_LAST_REASONING) == ["U:Q|A:⟦A|⟧U:R|A:⟦<think></think>B|⟧"]
    assert prepare(record, chat_template=KEEPS_LAST_REASONING, template_vars=off) == [
        "U:Q|A:<think></think>⟦A|⟧",
        "U:Q|A:A|U:R|A:<think></think>⟦B|⟧",
    ]
    assert prepare(chat("Q", "A"), chat_template=CUTS_REASONING) == ["U:Q|A:<think>⟦</think>A|⟧"]
    with pytest.raises(UserError, match="enable_thinking: true"):
        prepare(REASONED, chat_template=KEEPS_LAST_REASONING, template_vars=off)


def test_a_prompt_that_depends_on_a_message_is_found_for_each_conversation(prepare):
    template = chatml(PLAIN, "{% if '/quick' in messages[-1].content %}<think></think>{% endif %}")
    expected = ["U:a|A:⟦b|⟧", "U:a /quick|A:<think></think>⟦b|⟧"]
    assert prepare(chat("a", "b"), chat("a /quick", "b"), chat_template=template) == expected


def test_the_system_text_is_where_it_is_at_generation(prepare):
    expected = ["[Q]Be brief: a[A]⟦b|⟧", "[Q]a[A]b|[Q]Be brief: c[A]⟦d|⟧"]
    assert prepare(chat("a", "b", "c", "d"), chat_template=MOVES_SYSTEM, system="Be brief") == expected
    assert prepare(chat("a", "b") | {"system": "Own"}, system="Default") == ["S:Own|U:a|A:⟦b|⟧"]


@pytest.mark.parametrize(
    ("template", "lost"),
    [
        (chatml("{% if m.role != 'system' %}" + PLAIN + "{% endif %}"), "a system message"),
        (chatml("{{ m.content[:8] }}"), "a user message"),
    ],
)
def test_text_that_a_template_drops_is_an_error(template, lost, prepare):
    with pytest.raises(UserError, match=f"leaves out {lost}"):
        prepare(chat("A long question", "A") | {"system": "Brief."}, chat_template=template)


def test_a_template_with_no_generation_prompt_trains_no_header(prepare):
    template = "{% for m in messages %}{{ m.role }}> {{ m.content }}<|im_end|>{% endfor %}"
    assert prepare(chat("a", "b", "c", "d"), chat_template=template) == [
        "user> a|assistant> ⟦b|⟧user> c|assistant> ⟦d|⟧"
    ]


def test_a_generation_prompt_that_differs_from_the_header_is_the_context(prepare):
    template = "{% for m in messages %}{{ m.role }}> {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}answer: {% endif %}"
    assert prepare(chat("a", "b"), chat_template=template) == ["user> a|answer: ⟦b|⟧"]


def test_a_reply_that_starts_inside_a_token_is_said(prepare):
    prepare(chat("Q", "\nA"), model=support.shared("models/qwen2.5-0.5b"))
    assert "make one token" in prepare.said


def test_a_text_that_has_its_bos_gets_no_second(prepare, base, tmp_path):
    backend = byte_tokenizer().backend
    backend.post_processor = tokenizers.processors.TemplateProcessing("<|im_start|> $A", None, [("<|im_start|>", 257)])
    backend.save(str(tmp_path / "tokenizer.json"))
    both = prepare({"text": "ab"}, {"text": "<|im_start|>ab<|endoftext|>"}, tokenizer=tmp_path / "tokenizer.json")
    assert both == ["<|im_start|>⟦ab<|endoftext|>⟧"] * 2


def test_a_long_conversation_is_split_between_turns(prepare):
    record = chat("a", "1", "b", "2", "c", "3" * 200, "d", "4", "e", "5", "f", "6") | {"system": "S"}
    expected = ["S:S|U:a|A:⟦1|⟧U:b|A:⟦2|⟧", "S:S|U:d|A:⟦4|⟧U:e|A:⟦5|⟧", "S:S|U:f|A:⟦6|⟧"]
    assert prepare(record, overlong="split", seq_len=64) == expected and "dropped 1 of 4" in prepare.said
    assert prepare(record, chat("g", "7"), seq_len=64) == ["U:g|A:⟦7|⟧"] and "data.overlong=split" in prepare.said
    assert prepare(record, overlong="split", seq_len=64, train_on="last") == ["S:S|U:e|A:5|U:f|A:⟦6|⟧"]
    assert prepare(record, overlong="split") == prepare(record)


def test_a_conversation_of_very_many_replies_needs_split(prepare):
    record = chat(*"ab" * 1001)
    with pytest.raises(UserError, match=r"over 1,000 replies, which need data\.overlong=split"):
        prepare(record)
    assert prepare(record, overlong="split", seq_len=64)[0] == "U:a|A:⟦b|⟧U:a|A:⟦b|⟧" and "dropped" not in prepare.said


def test_max_records_counts_usable_training_records(prepare):
    records = chat("a", ""), chat("b", "1"), chat("c", "2"), {"not": "read"}
    assert prepare(*records, max_records=2) == ["U:b|A:⟦1|⟧", "U:c|A:⟦2|⟧"]


def test_records_in_both_training_and_validation_data_are_counted(prepare, tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", [REASONED, chat("ab", "c"), chat("x", "y"), chat("x", "y")])
    prepare(REASONED, chat("a", "bc"), chat("x", "y"), val=val, chat_template=KEEPS_LAST_REASONING)
    assert "3 records of the validation data" in prepare.said


def test_a_folder_does_not_train_on_the_file_of_data_val(prepare, tmp_path):
    val = write_jsonl(tmp_path / "spare.jsonl", [chat("held", "out")])
    assert prepare(chat("a", "b"), train=tmp_path, val=val) == ["U:a|A:⟦b|⟧"] and "spare.jsonl" in prepare.said


@pytest.fixture
def named(base, tmp_path):
    """A model with a template for tools beside its default."""
    folder = shutil.copytree(base, tmp_path / "named")
    (folder / "chat_template.jinja").unlink()
    listed = [{"name": "default", "template": CHATML}, {"name": "tool_use", "template": NEEDS_TOOLS}]
    config = json.loads((folder / "tokenizer_config.json").read_text()) | {"chat_template": listed}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def test_templates_by_name_from_a_config_a_folder_or_the_hub(prepare, named, monkeypatch):
    monkeypatch.setattr(chat_template, "download", lambda name, *_, **__: {"someone/chat-model": named}[name])
    records, expected = (chat("a", "b"), chat("a", "b") | {"tools": [TOOL]}), ["U:a|A:⟦b|⟧", "oven;U:a|A:⟦b|⟧"]
    assert prepare(*records, model=named) == expected
    for source in (named, named / "tokenizer_config.json", "someone/chat-model"):
        assert prepare(*records, chat_template=source) == expected
    assert prepare(records[1], model=named, chat_template="tool_use") == expected[1:]
    with pytest.raises(UserError, match="has no chat template"):
        prepare(records[0], chat_template=named / "config.json")


def test_the_advice_for_a_model_with_no_template_works(prepare, tmp_path):
    (tmp_path / "tokenizer.json").write_text(byte_tokenizer().backend.to_str().replace("|im_", "|other_"))
    with pytest.raises(UserError, match=r"chat_template=chatml with data.add_tokens='<\|im_start\|>,<\|im_end\|>'"):
        prepare(chat("a", "b"), tokenizer=tmp_path)
    advised = {"chat_template": "chatml", "add_tokens": "<|im_start|>,<|im_end|>"}
    assert prepare(chat("a", "b"), tokenizer=tmp_path, **advised) == ["U:a|A:⟦b|⟧"] and not prepare.said


def test_template_variables_are_text_and_a_records_own_win(prepare):
    day = "{{ 1 + 1 }} {% generation %} \\ ' \" é"
    records = chat("a", "b"), chat("a", "b") | {"chat_template_kwargs": {"day": "Monday"}}
    variables = json.dumps({"day": day, "dya": 1})
    assert prepare(*records, chat_template=DATED, template_vars=variables) == [f"{day}U:a|A:⟦b|⟧", "MondayU:a|A:⟦b|⟧"]
    assert "dya, which is no variable" in prepare.said


@pytest.mark.slow
def test_a_run_keeps_its_system_text_and_variables_for_generation(make_config, tmp_path):
    config = dated_config(make_config, tmp_path)
    config.data.system, config.data.template_vars = "S", {"day": "Monday"}
    jtrain.fit(config)
    run = RunDirectory(tmp_path / "run")
    for model, expected in [
        (trained_model(run, {}), "MondayS:S|U:Q|A:"),
        (folder_model(str(run.final), {}), "MondayS:S|U:Q|A:"),
        (trained_model(run, {"data.template_vars": {"day": "Friday"}, "data.system": "T"}), "FridayS:T|U:Q|A:"),
    ]:
        assert shortened(model.files.tokenizer.decode(model.files.prompt_ids("Q", chat=True))) == expected


@pytest.mark.slow
def test_a_run_whose_reading_is_corrected_says_so_and_can_go_on(make_config, tmp_path, monkeypatch):
    records = [{"prompt": chat(str(n), "no", "?")["messages"], "completion": "yes"} for n in range(12)]
    as_once_read = [chat(str(n), "no", "?", "yes") for n in range(12)]
    data = write_jsonl(tmp_path / "chats.jsonl", as_once_read)
    with monkeypatch.context() as patched:
        patched.setattr(language, "READING", 1)
        support.train_until(config := make_config(data__train=data, data__seq_len=64, training__max_steps=2), 1)
    write_jsonl(data, records)
    with pytest.raises(UserError, match=r"has since been corrected.*training\.allow_changed_inputs=true"):
        jtrain.fit(config)
    config.training.allow_changed_inputs = True
    assert jtrain.fit(config).step == 2


def dated_config(make_config, tmp_path):
    data = write_jsonl(tmp_path / "chats.jsonl", [chat(str(n), "b") for n in range(12)])
    return make_config(data__train=data, data__chat_template=DATED, data__seq_len=64, training__max_steps=2)


@pytest.mark.slow
@pytest.mark.parametrize("has_record", [True, False])
def test_a_dated_run_resumes_on_another_day(has_record, make_config, tmp_path, monkeypatch):
    support.train_until(config := dated_config(make_config, tmp_path), 1)
    if has_record:
        (tmp_path / "run/training_log.jsonl").unlink()
    else:
        (tmp_path / "run/template_date.json").unlink()

    class Tomorrow(datetime.date):
        @classmethod
        def today(cls):
            return super().today() + datetime.timedelta(1)

    with monkeypatch.context() as patched:
        patched.setattr(datetime, "date", Tomorrow)
        patched.setenv("JTRAIN_CACHE_DIR", str(tmp_path / "new cache"))
        assert jtrain.fit(config).step == 2
        jtrain.build(support.variant(config, tmp_path / "new")).close()
    days = {json.loads((tmp_path / run / "template_date.json").read_text())["date"] for run in ("run", "new")}
    assert len(days) == 2
