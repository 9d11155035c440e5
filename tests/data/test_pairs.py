import csv
import json

import numpy as np
import pytest
import support

from jtrain.data.packing import NO_REPLY, NO_TARGET, SHARED_PROMPT, pack_tightly
from jtrain.data.pairs import EQUAL_REASON
from jtrain.data.prompts import PromptReader
from jtrain.data.readers import Record
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.errors import UserError

CHAT, PLAIN = byte_tokenizer("chatml"), byte_tokenizer("none")
PAIR = {"prompt": "Q", "chosen": "yes", "rejected": "no"}


def turn(role, text):
    return {"role": role, "content": text}


def said(who, text):
    return {"from": who, "value": text}


USER, YES, NO = turn("user", "Q"), turn("assistant", "yes"), turn("assistant", "no")
EARLIER = [turn("system", "S"), turn("user", "Hi"), turn("assistant", "Hello")]


@pytest.fixture
def read(tmp_path):
    def read(records, tokenizer=CHAT, columns=(None, None), reads_pairs=True, **options):
        path = support.write_jsonl(tmp_path / "pairs.jsonl", records)
        return support.corpus_of(path, tokenizer, (*columns, "pairs" * reads_pairs), **options)

    return read


def parts(corpus, tokenizer=CHAT):
    """Of its first pair: the prompt and the replies. All of the replies, and nothing else, must be targets."""
    (prompt, split), ids = corpus.splits[0], corpus.ids[: corpus.lengths[0]].tolist()
    assert corpus.is_target[: len(ids)].tolist() == [at >= prompt for at in range(len(ids))]
    return [tokenizer.decode(part) for part in (ids[:prompt], ids[prompt:split], ids[split:])]


def asked(messages):
    return "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages) + "<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("record", "history"),
    [
        (PAIR, []),
        ({"Question": "Q", "Chosen": "yes", "Rejected": "no", "system": ""}, []),
        ({"instruction": "Q", "chosen_response": "yes", "rejected_response": "no"}, []),
        ({"prompt": EARLIER, "chosen": [USER, YES], "rejected": [USER, NO]}, EARLIER),
        ({"prompt": [*EARLIER, USER], "chosen": [*EARLIER, USER, YES], "rejected": [*EARLIER, USER, NO]}, EARLIER),
        ({"prompt": [USER], "chosen": [YES], "rejected": [NO]}, []),
        ({"prompt": "Q", "chosen": [YES], "rejected": "no"}, []),
        ({"prompt": "Q", "chosen": [USER, YES], "rejected": [USER, NO], "messages": [USER, YES]}, []),
        ({"instruction": "Q", "input": "", "chosen": "yes", "rejected": "no"}, []),
        ({"conversations": [said("human", "Q")], "chosen": said("gpt", "yes"), "rejected": said("gpt", "no")}, []),
        ({"chosen": [*EARLIER, USER, YES], "rejected": [*EARLIER, USER, NO]}, EARLIER),
        ({"prompt": [*EARLIER, USER], "chosen": "yes", "rejected": "no"}, EARLIER),
        ({"instruction": "Q", "chosen": "yes", "rejected": "no", "system": "S", "history": [["Hi", "Hello"]]}, EARLIER),
    ],
)
def test_each_form_gives_the_same_tokens_and_the_same_prompt(record, history, read):
    corpus, expected = read([record]), asked([*history, USER])
    assert parts(corpus) == [expected, "yes<|im_end|>", "no<|im_end|>"] and not corpus.tallies.unused_columns
    (prompt,) = PromptReader(CHAT, 1000).read([Record("here", record)])
    assert (CHAT.decode(prompt.ids), prompt.reference, prompt.key) == (expected, "yes", corpus.keys[0])


def test_columns_can_be_named_and_a_csv_file_gives_the_same(read, tmp_path):
    expected = parts(read([PAIR]))
    assert parts(read([{"ask": "Q", "good": "yes", "rejected": "no"}], columns=("ask", "good"))) == expected
    with (tmp_path / "pairs.csv").open("w") as file:
        csv.writer(file).writerows([["chosen", "rejected"], [json.dumps([USER, YES]), json.dumps([USER, NO])]])
    assert parts(support.corpus_of(tmp_path / "pairs.csv", CHAT, (None, None, "pairs"))) == expected


def test_two_whole_texts_share_their_beginning_and_take_no_template(read):
    end = CHAT.decode([CHAT.eos_id])
    assert parts(read([{"chosen": "A: Hi B: yes", "rejected": "A: Hi B: no"}])) == [
        "A: Hi B:",
        f" yes{end}",
        f" no{end}",
    ]
    assert parts(read([PAIR], PLAIN)) == ["Q", f"yes{end}", f"no{end}"]


def test_replies_that_begin_alike_are_targets_in_full(read):
    assert parts(read([PAIR | {"rejected": "yes!"}]))[1:] == ["yes<|im_end|>", "yes!<|im_end|>"]


def test_a_reply_of_several_turns_keeps_its_prompt_and_trains_only_the_assistant(read):
    corpus = read([{"prompt": "Q", "chosen": [YES, turn("user", "R"), YES], "rejected": [NO, turn("user", "R"), NO]}])
    assert CHAT.decode(corpus.ids[: corpus.splits[0, 0]].tolist()) == asked([USER])
    assert CHAT.decode(corpus.ids[corpus.is_target].tolist()) == "yes<|im_end|>" * 2 + "no<|im_end|>" * 2


def test_a_batch_holds_each_prompt_once(read):
    records = [
        {"prompt_ids": [1, 2, 3], "chosen_ids": [4, 5], "rejected_ids": [6]},
        {"prompt_input_ids": [7], "chosen_input_ids": [8], "rejected_input_ids": [9, 10]},
    ]
    sequences = support.sequences_of(read(records), 11, pack_tightly)
    batch, none, prompt = sequences.gather(np.array([0]), np.array([0])), NO_TARGET, SHARED_PROMPT
    assert batch.tokens[0].tolist() == [1, 2, 3, 4, 3, 6, 7, 7, 9, 10, 0]
    assert batch.positions[0].tolist() == [0, 1, 2, 3, 2, 3, 0, 0, 1, 2, 0]
    assert batch.targets[0].tolist() == [none, none, 4, 5, 6, none, 8, 9, 10, none, none]
    assert batch.replies[0].tolist() == [prompt, prompt, 0, 0, 1, 1, 2, 3, 3, 3, NO_REPLY]
    assert sequences.work(np.array([0])).tokens == 10


def test_equal_empty_and_long_pairs_are_left_out_and_counted(read):
    same_ids = {"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [2]}
    equal = [PAIR | {"rejected": "yes"}, {"chosen": [USER, YES], "rejected": [USER, YES]}, same_ids]
    corpus = read(
        [
            *equal,
            PAIR | {"rejected": " "},
            PAIR | {"prompt": None, "rejected": "yet"},
            PAIR,
            PAIR | {"rejected": "no" * 20},
        ]
    )
    assert corpus.tallies.dropped == {EQUAL_REASON: 3, "empty, or with no reply": 1, "pairs with an empty prompt": 1}
    (source,) = support.sequences_of(corpus, int(corpus.lengths[0])).sources
    assert (source.records, source.too_long) == (1, 1)


def test_max_records_counts_only_pairs_that_are_kept(read):
    assert len(read([PAIR | {"rejected": "yes"}, PAIR, PAIR, PAIR], max_records=2).lengths) == 2


@pytest.mark.parametrize(
    ("record", "reads_pairs", "message"),
    [
        (PAIR, False, "suits objective.name=dpo"),
        ({"prompt_ids": [1], "chosen_ids": [2], "rejected_ids": [3]}, False, "suits objective.name=dpo"),
        ({"prompt": "Q"}, False, "suit objective.name=grpo"),
        ({"messages": [USER]}, False, "suit objective.name=grpo"),
        ({"messages": [USER, YES]}, True, "suits objective.name=sft"),
        ({"text": "Once"}, True, "suits objective.name=sft"),
        ({"prompt": "Q"}, True, "suits objective.name=grpo"),
        ({"messages": [USER]}, True, "suits objective.name=grpo"),
        ({"prompt": "Q", "chosen": "yes"}, True, "line 1.*has chosen and rejected, and it has prompt, chosen"),
        ({"chosen": "yes", "rejected": "no", "ask": "Q"}, True, "no prompt.*data.input_column"),
        ({"chosen": [USER, YES], "rejected": [turn("user", "R"), NO]}, True, "differ before"),
        ({"chosen": [YES], "rejected": [NO]}, True, "no prompt"),
        ({"prompt": "Q", "chosen_text": "yes", "rejected_text": "no"}, True, "rename its fields"),
        (PAIR | {"images": ["a.png"]}, True, "only text"),
    ],
)
def test_data_that_does_not_suit_says_what_it_would(record, reads_pairs, message, read):
    with pytest.raises(UserError, match=message):
        read([record], reads_pairs=reads_pairs)
