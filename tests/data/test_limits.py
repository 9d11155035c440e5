"""Inputs that would otherwise run for ever or fill the memory. The limits are lowered, so that the tests are quick."""

import contextlib
import json
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import support
from support import chat, corpus_of, flags, write_jsonl

import jtrain
from jtrain.data import chat_sandbox, preprocess
from jtrain.data.chat_sandbox import TemplateLimitError
from jtrain.data.chat_template import CHATML
from jtrain.data.chat_turns import chat_examples
from jtrain.data.conversations import Conversation
from jtrain.data.tokenizer import Tokenizer, byte_tokenizer
from jtrain.errors import UserError
from jtrain.hf.gguf import modelfile
from jtrain.main import main

FOR_EVER = "{% for i in range(99999) %}{% for j in range(99999) %}BODY{% endfor %}{% endfor %}"
ENDLESS = FOR_EVER.replace("BODY", "")
TWICE = "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}"


def repeated(start, change, result="ns.x"):
    loop = f"{{% for i in range(18) %}}{{% set ns.x = {change} %}}{{% endfor %}}"
    return f"{{% set ns = namespace(x={start}) %}}{loop}{{{{ {result} }}}}"


GROWING = [
    "'x' * 10**9",
    "10**9 * 'x'",
    "[1] * 10**9",
    "[big] * 9999",
    "'x' | center(1000000000)",
    "'x'.ljust(1000000000)",
    "'x'['zfill'](10**9)",
    "('x' | safe).rjust(10**9)",
    "('x' | attr('center'))(10**9)",
    "['x'] | map('center', 10**9) | list",
    "range(9999) | map('string') | map('center', 99999) | list",
    "'a\nb' | indent(width=10**9)",
    "('\t' * 9999).expandtabs(99999)",
    "range(99999) | join(big)",
    "big.join(range(9999) | map('string'))",
    "big | replace('x', big)",
    "big.replace('', big)",
    "big.translate({120: big})",
    "big | wordwrap(1, wrapstring=big)",
    "'%1000000000s' % 'x'",
    "'%*s' % (10**9, 'x')",
    "'%.1000000000f' | format(1)",
    "('%(a)s' * 9999) % {'a': big}",
    "'{:1000000000}'.format(1)",
    "'{:{}}'.format(1, 10**9)",
    "('{0}' * 9999).format(big)",
    "[[1]] | tojson(indent=10**9)",
    "[1] | batch(10**9, 0) | list",
    "[1] | slice(10**9) | list",
    "1.5 | round(10**9, 'ceil')",
    "(1).to_bytes(10**9, 'big')",
    "lipsum(10**6)",
    "{}.fromkeys(range(9999), big)",
]
RUNAWAYS = {
    "loops": (ENDLESS, "steps"),
    "loops that write": (FOR_EVER.replace("BODY", "x" * 9999), "characters"),
    "loops into a variable": ("{% set x %}" + FOR_EVER.replace("BODY", "{{ big }}") + "{% endset %}", "characters"),
    "filtered loop": (ENDLESS.replace("j in range(99999)", "j in range(99999) if false"), "steps"),
    "recursive loop": ("{% for x in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}", "steps"),
    "macro": (TWICE, "steps"),
    "bottomless macro": ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion limit"),
    "~": (repeated("big", "ns.x ~ ns.x"), "characters"),
    "+": (repeated("big", "ns.x + ns.x"), "characters"),
    "list + list": (repeated("[big]", "ns.x + ns.x"), "characters"),
    "list of lists": (repeated("big", "[ns.x, ns.x]", "1"), "characters"),
    "namespaces": (repeated("big", "namespace(a=ns.x, b=ns.x)"), "characters"),
    "escapes": (repeated("'\"' * 9999", "ns.x | tojson"), "characters"),
    "power": ("{{ 9 ** (9 ** 9) }}", "bits"),
    "squares": (repeated("99", "ns.x * ns.x"), "bits"),
    "long": ("{{ '" + "x" * (1 << 22) + "' }}", "4,194,304 characters"),
    "dense": ("{{ x }}" * 2000, "5,000 words"),
    "deep": ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "compiler"),
    "deep loops": ("{% for x in y %}" * 30 + "{% endfor %}" * 30, "compiler"),
} | {code: ("{{ " + code + " }}", "characters") for code in GROWING}


@pytest.fixture(autouse=True)
def _fewer_steps(monkeypatch):
    monkeypatch.setattr(chat_sandbox._Budget, "_most_steps", 2000)
    monkeypatch.setattr(chat_sandbox, "_SECONDS_PER_STEP", 1.0)
    monkeypatch.setattr(chat_sandbox, "_MOST_SOURCE_TOKENS", 5000)


@contextlib.contextmanager
def peak_below(size):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < size
    finally:
        tracemalloc.stop()


def render(source, *turns):
    conversation = Conversation(chat(*turns)["messages"])
    return byte_tokenizer("{% set big = 'x' * 99999 %}" + source).template.render(conversation)


@pytest.mark.parametrize("name", RUNAWAYS)
def test_a_runaway_template_is_stopped_before_it_fills_the_memory(name):
    source, limit = RUNAWAYS[name]
    with peak_below(64 << 20), ThreadPoolExecutor(1) as pool, pytest.raises(TemplateLimitError, match=limit):
        pool.submit(render, source, "Hi").result()


def test_slow_steps_are_stopped_by_the_clock(monkeypatch):
    monkeypatch.setattr(chat_sandbox, "_SECONDS_PER_STEP", 1e-9)
    with pytest.raises(TemplateLimitError, match="runs for more than"):
        render(FOR_EVER.replace("BODY", "{% if 'xy' in big %}{% endif %}"), "Hi")


def test_the_same_operations_work_at_a_usual_size():
    source = (
        "{{ '-' * 3 }} {{ 2 ** 10 % 1000 }} {{ '%03d %s' % (1700000000, 'a') }} {{ '{:>3}{x}'.format(1, x=2) }} "
        "{{ ', '.join(messages | map(attribute='role')) }} {{ [1, 2] | join('+') | center(5) }} {{ 'a' ~ ([1] + [2]) }}"
        "{% for a, b in {'k': 1}.items() if b %} {{ (a, b) | tojson(indent=1) | indent(1) }}{% endfor %}"
        "{% filter upper %} x{% endfilter %}"
    )
    expected = '--- 24 1700000000 a   12 user, assistant  1+2  a[1, 2] [\n  "k",\n  1\n ] X'
    assert render(source, "Hi", "Yes") == expected


def test_limits_grow_with_the_conversation():
    """It looks back from each message, and copies the text so far."""
    source = (
        "{% set ns = namespace(text='') %}{% for m in messages %}{% for _ in range(loop.index) %}{% endfor %}"
        "{% set ns.text = ns.text + m.content | trim %}{% endfor %}{{ ns.text }}"
    )
    assert render(source, *["x" * 12_000] * 400) == "x" * 4_800_000


def test_limits_grow_with_the_tools():
    source = (
        "{% set ns = namespace(x='') %}{% for t in tools %}{% set ns.x = ns.x + t | tojson %}{% endfor %}{{ ns.x }}"
    )
    tools = [{"name": "x" * 1000}] * 200
    text = byte_tokenizer(source).template.render(Conversation(chat("Hi")["messages"], tools))
    assert text == "".join(map(json.dumps, tools))


def test_a_conversations_prompts_are_not_all_held_at_once():
    conversation, template = Conversation(chat(*["x" * 2000] * 200)["messages"]), byte_tokenizer().template
    with peak_below(8 << 20):
        (example,) = chat_examples(template, conversation, list(range(1, 200, 2)))
    assert len(example.replies) == 100


def test_a_limit_is_no_bad_record(tmp_path):
    tokenizer = byte_tokenizer("{% if 'loop' in messages[0].content %}" + ENDLESS + "{% endif %}" + CHATML)
    path = write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Yes"), chat("loop", "No")])
    with pytest.raises(UserError, match=r"line 2: The chat template takes more than the limit .* another\.$"):
        corpus_of(path, tokenizer, skip_bad_records=True)


def test_a_limit_is_not_taken_for_a_template_that_ollama_cannot_have():
    with pytest.raises(TemplateLimitError):
        modelfile("m.gguf", byte_tokenizer(ENDLESS), [258], is_chat=True)


@pytest.fixture
def longest_text(monkeypatch):
    """Tells the length of the longest text that was tokenised alone."""
    lengths, encode = [0], Tokenizer.encode
    monkeypatch.setattr(Tokenizer, "encode", lambda self, text: lengths.append(len(text)) or encode(self, text))
    return lambda: max(lengths)


@pytest.mark.parametrize(("length", "limit"), [(1 << 20, "4096 positions"), (9 << 20, "8,388,608 characters")])
def test_a_huge_prompt_is_refused_without_tokenising_it(length, limit, base, make_config, longest_text, capsys):
    prompt = "x" * length
    for arguments in (
        ["generate", str(base), f"--prompt={prompt}"],
        ["generate", str(base), f"--prompt={prompt}", "--raw"],
        [*flags(make_config()), f"--config.tracking.sample_prompts={prompt}"],
    ):
        assert main(arguments) == 2
        error = capsys.readouterr().err
        assert limit in error and len(error) < 1000
    assert longest_text() < 100_000


@pytest.mark.parametrize("template", ["chatml", "none"])
def test_a_huge_example_is_left_out_and_counted(template, tmp_path, monkeypatch):
    monkeypatch.setattr(preprocess, "MOST_AT_ONCE", 1000)
    pairs = [("Hi", "Yes"), ("x" * 1001, "No"), ("Hi", "x" * 1001)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": prompt, "completion": reply} for prompt, reply in pairs])
    corpus = corpus_of(path, byte_tokenizer(template))
    assert len(corpus.lengths) == 1 and corpus.tallies.dropped == {preprocess._TOO_LONG_REASON: 2}


def test_the_turns_beside_a_huge_message_still_train(tmp_path, monkeypatch, longest_text):
    monkeypatch.setattr(preprocess, "MOST_AT_ONCE", 1000)
    huge, tokenizer = "x" * 200_000, byte_tokenizer()
    short = corpus_of(write_jsonl(tmp_path / "short.jsonl", [chat("Hi", "Yes")]), tokenizer)
    unanswered = corpus_of(write_jsonl(tmp_path / "a.jsonl", [chat("Hi", "Yes", huge)]), tokenizer)
    path = write_jsonl(tmp_path / "b.jsonl", [chat(huge, "No", "Hi", "Yes")])
    split = corpus_of(path, tokenizer, chat=preprocess.ChatOptions(split_above=64))
    assert short.fingerprint == unanswered.fingerprint == split.fingerprint and longest_text() < 100_000


def test_text_with_no_gap_is_cut_anyway(monkeypatch):
    monkeypatch.setattr(preprocess, "MOST_AT_ONCE", 1000)
    monkeypatch.setattr(preprocess, "_FORCED_PIECE_CHARACTERS", 100)
    pieces = list(preprocess.pieces_of(["x" * 300] * 10, byte_tokenizer()))
    assert [piece.text for piece in pieces] == ["x" * 100] * 30
    assert [(piece.is_first, piece.is_last) for piece in pieces] == [(i == 0, i == 29) for i in range(30)]


def aliases(first, wrap):
    lines = [f"    a{n}: &a{n} " + wrap.format(*[f"*a{n - 1}"] * 2) for n in range(1, 60)]
    return "\n".join(["data:", "  template_vars:", f"    a0: &a0 {first}", *lines])


CONFIGS = {
    "lists": (aliases("x", "[{}, {}]"), "100,000 values"),
    "mappings": (aliases("x", "{{a: {}, b: {}}}"), "100,000 values"),
    "merges": (aliases("{a: 1}", "{{<<: [{}, {}]}}"), "100,000 values"),
    "text": (aliases("x" * 10_000, "[{}, {}]"), "4,194,304 characters"),
    "deep": ("data: " + "[" * 200 + "]" * 200, "100 levels"),
    "large": ("#" * (5 << 20), "4,194,304 bytes"),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_a_huge_config_is_refused(name, tmp_path):
    (tmp_path / "a.yaml").write_text(CONFIGS[name][0])
    with pytest.raises(UserError, match=f"a.yaml.*limit of {CONFIGS[name][1]}"):
        jtrain.load_config(tmp_path / "a.yaml")


def test_a_huge_system_message_or_template_file_is_refused(make_config, tmp_path, capsys):
    text = "x" * (5 << 20)
    (tmp_path / "big.jinja").write_text(text)
    for flag, cause in ((f"system={text}", "data.system"), (f"chat_template={tmp_path}/big.jinja", "big.jinja")):
        assert main(["prepare", *flags(make_config()), f"--config.data.{flag}"]) == 2
        error = capsys.readouterr().err
        assert cause in error and "limit of 4,194,304" in error


@pytest.mark.parametrize("field", ["num_hidden_layers", "hidden_size", "vocab_size", "max_position_embeddings"])
def test_absurd_dimensions_are_refused(field, tmp_path, capsys):
    folder = support.write_model(tmp_path)
    (folder / "config.json").write_text(json.dumps(support.QWEN2 | {field: 10**12}))
    assert main(["generate", str(folder), "--prompt=x"]) == 2
    assert f"{field} is 1,000,000,000,000, above the limit" in capsys.readouterr().err


def test_aliases_in_a_flag_and_deep_json_are_refused(make_config, tmp_path, capsys):
    values = ", ".join(["a0: &a0 x", *(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]" for n in range(1, 60))])
    assert main(["prepare", *flags(make_config()), f"--config.data.template_vars={{{values}}}"]) == 2
    assert "limit of 100,000 values" in capsys.readouterr().err
    (support.write_model(tmp_path) / "config.json").write_text('{"a": ' + "[" * 100_000 + "]" * 100_000 + "}")
    assert main(["generate", str(tmp_path), "--prompt=x"]) == 2
    assert "config.json is nested too deeply" in capsys.readouterr().err
