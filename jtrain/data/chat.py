"""A chat template: rendering a conversation as transformers does, and what it writes around a reply."""

import contextlib
import datetime
import functools
import json
import os
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.meta
import jinja2.nodes
import jinja2.runtime
import jinja2.sandbox
import jinja2.utils

from jtrain.config.schema import is_template_variable
from jtrain.data.conversations import REASONING_KEYS, ROLES, Conversation, Message
from jtrain.errors import UserError, first_line

Span = tuple[int, int]

_DICT_ATTRIBUTES = frozenset(dir(dict))
_CALL_SITE_OPTIONS = {"_loop_vars", "_block_vars"}  # Jinja adds these to a call, and drops them again
_USUAL_ATTRIBUTES = {
    str: frozenset(("startswith", "endswith", "split", "strip", "lstrip", "rstrip")),
    jinja2.runtime.LoopContext: frozenset(("first", "last", "index", "index0")),
}

# The conversations from which a template's habits are learnt.
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": _CALL["id"], "name": "look"}


class Ending(NamedTuple):
    """What a template writes after the text of a conversation's last reply."""

    end: str
    """Through the token at which the model stops."""
    trailer: str
    """The rest, such as a newline. The model never writes it."""
    is_implied: bool = False
    """The template writes nothing: a turn ends, as in GLM, with the opening of the next, and `end` is that."""


def common_length(text: str, other: str) -> int:
    """Of the start that the two share."""
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


class _GenerationTags(jinja2.ext.Extension):
    """Lets `{% generation %}` pass. Few templates have it, so turns are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's checks are most of a template's time, and these lookups need none."""
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _USUAL_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is jinja2.utils.Namespace and not attribute.startswith("_"):  # it has only what the template put there
            value = getattr(obj, attribute, None)
            if value is not None:
                return value
        return super().getattr(obj, attribute)

    def call(self, context: Any, function: Any, /, *arguments: Any, **options: Any) -> Any:
        is_of_text = type(function) is types.BuiltinMethodType and type(function.__self__) is str
        if is_of_text and function.__name__ in _USUAL_ATTRIBUTES[str] and options.keys() <= _CALL_SITE_OPTIONS:
            return function(*arguments)
        return super().call(context, function, *arguments, **options)


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], special_tokens: Iterable[str]) -> None:
        """`named_tokens` are variables such as `eos_token`; `special_tokens` is the text of all special tokens."""
        self.source = source
        self._eos = named_tokens["eos_token"]
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))))
        extensions = [jinja2.ext.loopcontrols, _GenerationTags]
        environment = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        environment.filters["tojson"] = _to_json
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise UserError(
                f"The chat template is not valid Jinja (line {error.lineno}: {error.message}). Set data.chat_template."
            ) from None
        self._globals = {
            **environment.globals,
            **named_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.now().strftime,
        }
        self._tree = environment.parse(source)
        self.names: set[str] = jinja2.meta.find_undeclared_variables(self._tree)
        """All variables that it reads."""
        self.variables = set(filter(is_template_variable, self.names))
        """Those that a user may set."""

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        if self._wants_arguments_as_text:
            conversation = conversation._replace(messages=list(map(_with_arguments_as_text, conversation.messages)))
        return self._render(conversation, add_generation_prompt)

    def _render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        variables = {
            **self._globals,
            **conversation.variables,
            "messages": conversation.messages,
            "tools": conversation.tools,
            "add_generation_prompt": add_generation_prompt,
        }
        try:
            # `Template.render` would copy all variables twice more.
            return "".join(self._template.root_render_func(self._template.new_context(variables, shared=True)))
        except Exception as error:  # a template is a program, and may fail in any way
            raise UserError(
                f"the chat template failed: {first_line(error)}. Mend the conversation, or set data.chat_template."
            ) from None

    def _probe(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """With a tool only if the template cannot do without."""
        try:
            return self._render(Conversation(list(messages)), add_generation_prompt)
        except UserError:
            return self._render(Conversation(list(messages), _TOOLS), add_generation_prompt)

    @functools.cached_property
    def _wants_arguments_as_text(self) -> bool:
        """DeepSeek's joins a tool call's arguments to a string."""
        for as_text in (False, True):
            with contextlib.suppress(UserError):
                self._probe(_QUESTION, _with_arguments_as_text(_CALLING) if as_text else _CALLING)
                return as_text
        return False

    @functools.cached_property
    def ending(self) -> Ending:
        _, shown, last = self._probe(_QUESTION, _ANSWER).rpartition("ANSWER")
        between = self._probe(_QUESTION, _ANSWER, _QUESTION).rpartition("ANSWER")[2].partition("QUESTION")[0]
        if not shown:
            raise UserError("the chat template does not show a reply's text. Set data.chat_template to another.")
        if not last and not between:
            raise UserError("the chat template does not mark where a reply ends. Set data.chat_template to another.")
        if not last:
            return Ending(self._through_special_token(between), "", is_implied=True)
        end = self._through_special_token(last)
        if last.startswith(end + self._eos) and between.startswith(end + self._eos) and end != self._eos:
            end += self._eos
        return Ending(end, last[len(end) :])

    def _through_special_token(self, text: str) -> str:
        special = self._special.search(text)
        return text[: special.end()] if special else text.rstrip() or text

    @functools.cached_property
    def implied_end_of_call(self) -> str:
        """If `ending.is_implied`: the opening of a tool's result, with which the model ends a turn that calls one."""
        with contextlib.suppress(UserError):
            calling, answered = self._probe(_QUESTION, _CALLING), self._probe(_QUESTION, _CALLING, _RESULT)
            opening, shown, _ = answered[common_length(calling, answered) :].partition("RESULT")
            if shown and opening:
                return self._through_special_token(opening)
        return self.ending.end

    @functools.cached_property
    def turn_ends(self) -> list[str]:
        """What ends a reply, and what ends a tool call if that is another special token."""
        ends = [self.ending.end]
        if self.ending.is_implied:
            return [*ends, self.implied_end_of_call]
        with contextlib.suppress(UserError):
            calling = self.without_trailer(self._probe(_QUESTION, _CALLING))
            ends += [token[0] for token in self._special.finditer(calling) if token.end() == len(calling)]
        return ends

    @functools.cached_property
    def sought_texts(self) -> list[str]:
        """Those that may make it, or us, treat a message specially: all that it compares, passes on or keeps."""
        nodes = jinja2.nodes
        kept = [assignment.node for assignment in self._tree.find_all(nodes.Assign)]
        users = self._tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Test))
        seekers = [user for user in users if getattr(user, "name", None) != "join"]  # which only writes its text
        operands = [child for seeker in seekers for child in seeker.iter_child_nodes()]
        texts = {"</think>", self.ending.end, *(text for node in kept + operands for text in _literal_texts(node))}
        return sorted({text.strip() for text in texts} - {"", *ROLES})

    def has_special_token(self, text: str) -> bool:
        return bool(self._special.search(text))

    def without_trailer(self, text: str) -> str:
        trailer = self.ending.trailer
        return text.removesuffix(trailer) if text.endswith(trailer) else text.rstrip()

    @functools.cached_property
    def missing_header(self) -> str:
        """What comes before a reply, in a template that has no generation prompt to write it."""
        prompt, answered = self._probe(_QUESTION, add_generation_prompt=True), self._probe(_QUESTION, _ANSWER)
        if prompt != self._probe(_QUESTION) or not answered.startswith(prompt):
            return ""
        header = answered[len(prompt) :].partition("ANSWER")[0]
        return header if header.strip() else ""

    @functools.cached_property
    def reasoning_close(self) -> str | None:
        """What it writes between a message's `reasoning_content` and its answer; None if it has no such field."""
        with contextlib.suppress(UserError):
            text = self._probe(_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, "REASONING"))
            if "REASONING" in text:
                return text.partition("REASONING")[2].partition("ANSWER")[0]
        return None


def _literal_texts(node: jinja2.nodes.Node) -> Iterator[str]:
    nodes = jinja2.nodes
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        yield node.value
    elif isinstance(node, nodes.Operand | nodes.Keyword | nodes.Tuple | nodes.List | nodes.CondExpr):
        for child in node.iter_child_nodes():
            yield from _literal_texts(child)


def _with_arguments_as_text(message: Message) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": _to_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
