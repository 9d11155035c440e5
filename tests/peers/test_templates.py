"""Random conversations under every chat template that TRL ships, against transformers' generation prompts."""

import itertools
import json
import random
import re
from collections import Counter
from pathlib import Path

import jinja2
import pytest
import trl
from support import chat
from transformers.utils.chat_template_utils import render_jinja_template

from jtrain.data.chat_turns import chat_examples, plain_example
from jtrain.data.conversations import Conversation
from jtrain.data.preprocess import Preprocessor, encode
from jtrain.data.readers import Record
from jtrain.data.record_forms import Columns
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer
from jtrain.errors import UserError

CONVERSATIONS = 40
FOR_IMAGES = ("idefics", "llava", "smolvlm")  # they take a message's content only as a list of parts
TEMPLATES = [
    path
    for path in sorted(Path(trl.__file__).with_name("chat_templates").glob("*.jinja"))
    if not path.name.startswith(FOR_IMAGES)
]
ENDINGS = ["ok.", "naïve 潮", 'a"b']
QUESTION = chat("QUESTION")["messages"]
NAMED = {"bos_token": "<bos>", "eos_token": "<eos>"}
MARKER = re.compile(r"<\|\w+\|?>|<\w+\|>|<｜[^｜]+｜>|<(?:start|end)_of_turn>|</assistant>")
WORD = re.compile(r"\b[a-z]+\d+x\b")
CAUSES = "leaves out|no place for the reply's reasoning|switches it off|template failed|no generation prompt"


def tokenizer_for(source):
    backend = byte_tokenizer().backend
    backend.add_special_tokens([*NAMED.values(), *sorted(set(MARKER.findall(source)))])
    return Tokenizer(backend.to_str(), NAMED, "the test's tokenizer", {"default": source})


class Draw:
    """A conversation in which each text has a word of its own: `user3x`, `reply4x`, `context5x`..."""

    def __init__(self, seed, quotes):
        self.random, self.numbers, self.quotes = random.Random(seed), itertools.count(), quotes
        self.messages, self.trained = [], []
        self.reasoning = self.random.choice([None, None, "inline", "reasoning_content"])
        self.tools = None
        if self.chance(0.3):
            parameters = {"type": "object", "properties": {"query": {"type": "string", "description": "What."}}}
            function = {"name": "search", "description": self.text("about"), "parameters": parameters}
            self.tools = [{"type": "function", "function": function}]
        self.variables = self.random.choice([{}, {}, {"enable_thinking": bool(self.reasoning)}])
        if self.chance(0.4):
            self.messages.append({"role": "system", "content": self.text("system")})
        for _ in range(self.random.randint(1, 3)):
            self.messages.append({"role": "user", "content": self.text("user")})
            if self.tools and self.chance(0.6):
                self.reply(calls=True)
                call = self.messages[-1]["tool_calls"][0]["id"]
                self.messages.append({"role": "tool", "tool_call_id": call, "name": "search"})
                self.messages[-1]["content"] = self.text("result")
            self.reply()

    def chance(self, share):
        return self.random.random() < share

    def text(self, kind):
        quote = f" {self.random.choice(self.quotes)}" if self.chance(0.15) else ""
        return f"{kind}{next(self.numbers)}x{quote} {self.random.choice(ENDINGS)}"

    def reply(self, calls=False):
        is_flagged, is_empty = self.chance(0.15), not calls and self.chance(0.1)
        kind = "context" if is_flagged else "reply"
        turn = {"role": "assistant", "content": "" if is_empty or (calls and self.chance(0.8)) else self.text(kind)}
        if calls:
            function = {"name": "search", "arguments": {"query": f"{kind}{next(self.numbers)}x"}}
            turn["tool_calls"] = [{"id": f"{len(self.messages):09}", "type": "function", "function": function}]
        if self.reasoning and not is_empty and self.chance(0.8):
            if self.reasoning == "inline":
                turn["content"] = f"<think>\n{self.text(kind)}\n</think>\n\n{turn['content']}"
            else:
                turn[self.reasoning] = self.text(kind)
        if not is_flagged and not is_empty:
            self.trained.append(len(self.messages))
        self.messages.append(turn | ({"weight": 0} if is_flagged else {}))

    @property
    def record(self):
        return {"messages": self.messages, "tools": self.tools, "chat_template_kwargs": self.variables}

    def rendered(self, source, count, prompt):
        """By transformers. DeepSeek's templates want a call's arguments as text, as OpenAI's API gives them."""
        messages = [{key: value for key, value in m.items() if key != "weight"} for m in self.messages[:count]]
        options = {"chat_template": source, "add_generation_prompt": prompt, **NAMED, **self.variables}
        try:
            return render_jinja_template([messages], self.tools, **options)[0][0]
        except TypeError:
            messages = json.loads(json.dumps(messages))
            for call in (call for message in messages for call in message.get("tool_calls", ())):
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
            return render_jinja_template([messages], self.tools, **options)[0][0]


def trained_pairs(record, tokenizer):
    """The context and text of each run of targets, from the tokens; and the number of examples."""
    items = Preprocessor(Columns(), tokenizer, tokenizer.size).items([Record("record", record)])
    pairs, documents = [], list(encode(items, tokenizer))
    for document in documents:
        ids = document.ids.tolist()
        for run in re.finditer(b"\1+", bytes(document.is_target)):
            pairs.append((tokenizer.decode(ids[: run.start()]), tokenizer.decode(ids[run.start() : run.end()])))
    return pairs, len(documents)


def words(value):
    return set(WORD.findall(json.dumps(value).replace("\\n", " ")))


def transformers_loses_nothing(draw, source):
    """Whether each trained turn goes on from its prompt with all of its words, after all those of the others."""
    try:
        draw.rendered(source, len(draw.messages), prompt=False)
        for index in draw.trained:
            prompt, answered = draw.rendered(source, index, prompt=True), draw.rendered(source, index + 1, prompt=False)
            context = [m for m in draw.messages[:index] if m["role"] != "assistant" or "weight" in m], draw.tools
            wanted = words(draw.messages[index]), words(context)
            has_call = "tool_calls" not in draw.messages[index] or "search" in answered[len(prompt) :]
            shown = all(w in answered[len(prompt) :] for w in wanted[0]) and all(w in prompt for w in wanted[1])
            is_closed = prompt.rstrip().endswith("</think>") and draw.reasoning
            if not (answered.startswith(prompt) and shown and has_call) or is_closed:
                return False
    except (jinja2.TemplateError, TypeError):
        return False
    return True


@pytest.fixture(scope="module")
def counts():
    counts = Counter()
    yield counts
    print(f"\n{len(TEMPLATES)} templates:", *(f"{count:6} {name}" for name, count in sorted(counts.items())), sep="\n")


@pytest.mark.parametrize("path", TEMPLATES, ids=lambda path: path.stem)
def test_each_turn_trains_as_it_will_be_generated(path, counts):
    source = path.read_text()
    tokenizer, accepted = tokenizer_for(source), 0
    asked, _ = render_jinja_template([QUESTION], chat_template=source, add_generation_prompt=True, **NAMED)
    quotes = [tokenizer.template.ending.end.strip(), asked[0].rpartition("QUESTION")[2].partition("think>")[0]]
    for seed in range(CONVERSATIONS):
        draw = Draw(f"{path.stem}{seed}", quotes)
        try:
            pairs, examples = trained_pairs(draw.record, tokenizer)
        except UserError as error:
            cause = re.search(CAUSES, str(error))
            assert cause and not transformers_loses_nothing(draw, source), (seed, error)
            counts[f"refused: {cause[0]}"] += 1
            continue
        assert len(pairs) == len(draw.trained), seed
        for index in draw.trained:
            turn = draw.messages[index]
            (context, target), *others = [pair for pair in pairs if any(word in pair[1] for word in words(turn))]
            assert not others and context == draw.rendered(source, index, prompt=True), seed
            texts = [*re.split("</?think>", turn["content"]), turn.get("reasoning_content", "")]
            assert all("".join(text.split()) in "".join(target.split()) for text in texts), seed
            assert {word for word in words(draw.record) if word in target} == words(turn), seed
            assert target.rstrip().endswith(tuple(end.strip() for end in tokenizer.template.turn_ends)), seed
            assert target.count("</think>") <= (not context.rstrip().endswith("</think>")), seed
        accepted += bool(pairs)
        counts["trained turns"] += len(pairs)
        counts[("no turn to train on", "one example", "several examples")[min(examples, 2)]] += 1
    assert accepted >= CONVERSATIONS / 8


def test_the_quick_way_for_plain_conversations_gives_the_same():
    generator, taken = random.Random(0), 0
    texts = ["Yes.", "Two\n\nlines", " spaced ", "\nlate", "user", "Be brief /nothink", "<think>", "{{ x }}", "潮"]
    for path in TEMPLATES:
        template = tokenizer_for(path.read_text()).template
        for _ in range(12):
            roles = ["system"] * generator.randint(0, 1) + ["user", "assistant"] * generator.randint(1, 3)
            messages = [{"role": role, "content": generator.choices(texts, [20, *[1] * 8])[0]} for role in roles]
            turns = [index for index, role in enumerate(roles) if role == "assistant"][generator.choice([0, -1]) :]
            if example := plain_example(template, Conversation(messages), turns):
                assert [example] == chat_examples(template, Conversation(messages), turns), (path.name, messages)
                taken += 1
    assert taken > 4 * len(TEMPLATES)
