"""Chat templates: rendering a conversation as transformers does, and finding the assistant's turns in it."""

import datetime
import functools
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.meta
import jinja2.sandbox

from jtrain.config.schema import is_template_variable
from jtrain.data.conversations import Conversation
from jtrain.errors import UserError, first_line

Span = tuple[int, int]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")
_DICT_ATTRIBUTES = frozenset(dir(dict))
_FILLER = "\ue000"  # private use: in no marker


class Markers(NamedTuple):
    """The text just before an assistant's turn, and the text that ends it."""

    header: str
    end: str


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """`message.role` is most of a template's time, and Jinja would first let an attribute lookup fail."""
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], special_tokens: Iterable[str]) -> None:
        """`named_tokens` are variables such as `eos_token`; `special_tokens` is the text of all special tokens."""
        self.source = source
        self._special_tokens = list(special_tokens)
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = _to_json
        variables = {
            **named_tokens,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.now().strftime,
        }
        # Few templates have generation tags, so turns are found without them.
        plain = _GENERATION_TAG.sub(lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source)
        try:
            self._template, self._variables = environment.from_string(plain), environment.globals | variables
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Set data.chat_template."
            ) from None

        self.variables = set(
            filter(is_template_variable, jinja2.meta.find_undeclared_variables(environment.parse(plain)))
        )

    @property
    def turn_ends(self) -> list[str]:
        return [self.markers.end]

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        try:
            variables = {"messages": conversation.messages, "tools": conversation.tools, **self._variables}
            # `render` would copy all variables twice more.
            context = self._template.new_context(
                variables | {"add_generation_prompt": add_generation_prompt}, shared=True
            )
            return "".join(self._template.root_render_func(context))
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(
                f"the chat template failed: {first_line(error)}. Mend the conversation, or set data.chat_template."
            ) from None

    @functools.cached_property
    def markers(self) -> Markers:
        """Found by rendering a conversation whose content is known."""
        words = ("QUESTION1", "ANSWER1", "QUESTION2", "ANSWER2")
        messages = [{"role": ("user", "assistant")[i % 2], "content": word} for i, word in enumerate(words)]
        pieces = re.split("|".join(words), self.render(Conversation(messages)))
        if len(pieces) != 5:
            raise UserError("the chat template does not show each message once. Set data.chat_template to another.")
        before, after = pieces[1], pieces[4]
        asked = Conversation(messages[:1])
        prompt = self.render(asked, add_generation_prompt=True)[len(self.render(asked)) :]
        # A generation prompt may go on past the header, as into an opening <think>.
        header = next((prompt[:n] for n in range(len(prompt), 1, -1) if before.endswith(prompt[:n])), before)
        token_ends = [after.index(token) + len(token) for token in self._special_tokens if token in after]
        end = after[: min(token_ends)] if token_ends else after.rstrip() or after
        if not header or not end:
            raise UserError("the chat template does not mark where a reply starts and ends. Set data.chat_template.")
        return Markers(header, end)

    def render_with_replies(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and the span of each assistant turn from after its header through its end marker.

        The conversation is rendered whole, because a template may treat a turn differently once others follow.
        """
        text = self.render(conversation)
        header, end = self.markers
        # A message may quote the markers. Search a rendering in which the quotes are blotted out.
        blotted = (
            Conversation(*_blot(list(conversation), self.markers)) if self._may_quote(conversation) else conversation
        )
        searched = text if blotted == conversation else self.render(blotted)
        spans, stop = [], 0
        while (start := searched.find(header, stop)) >= 0 and (stop := searched.find(end, start + len(header))) >= 0:
            stop += len(end)
            spans.append((start + len(header), stop))
        replies = [message for message in conversation.messages if message["role"] == "assistant"]
        if len(spans) != len(replies) or len(searched) != len(text):
            raise UserError(
                f"the chat template shows {len(spans)} of the {len(replies)} assistant turns between {header!r} and "
                f"{end!r}. Mend the conversation, or set data.chat_template."
            )
        if conversation.tools or any("tool_calls" in reply for reply in replies):
            _require_tools_shown(conversation, text, [text[start:stop] for start, stop in spans], replies)
        return text, spans

    def _may_quote(self, conversation: Conversation) -> bool:
        header, end = (marker.strip() for marker in self.markers)
        return bool(conversation.tools) or any(
            len(message) > 2 or header in message["content"] or end in message["content"]
            for message in conversation.messages
        )


def _blot(value: Any, markers: Markers) -> Any:
    if isinstance(value, str):
        for marker in markers:
            core = marker.strip() or marker  # a template may trim the whitespace around it
            value = value.replace(core, _FILLER * len(core))
        return value
    if isinstance(value, list):
        return [_blot(item, markers) for item in value]
    if isinstance(value, dict):
        return {name: item if name == "role" else _blot(item, markers) for name, item in value.items()}
    return value


def _require_tools_shown(conversation: Conversation, text: str, turns: list[str], replies: list[dict]) -> None:
    expected = [(tool, text) for tool in conversation.tools or ()]
    expected += [
        (call, turn) for reply, turn in zip(replies, turns, strict=True) for call in reply.get("tool_calls", ())
    ]
    for tool, shown in expected:
        function = tool.get("function", tool)
        name = str(function.get("name", "")) if isinstance(function, dict) else ""
        if name not in shown:
            raise UserError(f"the chat template leaves out the tool {name}. Set data.chat_template to one with tools.")
