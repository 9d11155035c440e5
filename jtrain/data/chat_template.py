"""Chat templates: finding and storing them, rendering as transformers does, and what they write around a reply."""

import contextlib
import datetime
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.nodes

from jtrain.config.schema import is_template_variable
from jtrain.data.chat_sandbox import MOST_SOURCE_CHARACTERS, SandboxedTemplate, TemplateLimitError, to_json
from jtrain.data.conversations import REASONING_KEYS, ROLES, Conversation, Message
from jtrain.download import HUB_ID, NoProgress, download
from jtrain.errors import UserError, first_line
from jtrain.files import read_json_object, read_text

Span = tuple[int, int]
Templates = dict[str, str]
"""Jinja sources by name. Most tokenizers have only `default`."""

DEFAULT, TOOL_USE = "default", "tool_use"
TEMPLATE_FILES = ["chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"]
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")

_BUILT_IN = {"none": {}, "chatml": {DEFAULT: CHATML}}
_NAMED_FOLDER = "additional_chat_templates"
_FILE_SUFFIXES = (".jinja", ".j2", ".json", ".txt")
_FILE_NAME = re.compile(r"\w[\w.-]*")

# Probe messages, which are rendered to see what a template writes around them.
_QUESTION = {"role": "user", "content": "QUESTION"}
_ANSWER = {"role": "assistant", "content": "ANSWER"}
_FUNCTION = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_CALL = {"id": "123456789", "type": "function", "function": {"name": "look", "arguments": {}}}
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
_RESULT = {"role": "tool", "content": "RESULT", "tool_call_id": _CALL["id"], "name": "look"}


class RenderError(UserError):
    """The template does not take this conversation."""


class Ending(NamedTuple):
    """What a template writes after the text of a conversation's last reply."""

    end: str
    """Through the token at which the model stops."""
    trailer: str
    """The rest, such as a newline. The model never writes it."""
    is_implied: bool = False
    """The template writes nothing: a turn ends, as in GLM, with the opening of the next, and `end` is that."""


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str], special_tokens: Iterable[str]) -> None:
        """`named_tokens` are variables such as `eos_token`; `special_tokens` is the text of all special tokens."""
        self.source = source
        self._eos = named_tokens["eos_token"]
        self._special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))))
        self._program = SandboxedTemplate(source)
        self._globals = {
            **self._program.globals,
            **named_tokens,
            "documents": None,
            "raise_exception": _raise_exception,
            "strftime_now": datetime.datetime.now().strftime,
        }
        self.names = self._program.names
        """All variables that it reads."""
        self.variables = set(filter(is_template_variable, self.names))
        """The variables that a user may set."""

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
            return self._program.run(variables)
        except TemplateLimitError:
            raise
        except Exception as error:  # a template is a program, and may fail in any way
            raise RenderError(
                f"the chat template failed: {first_line(error)}. Mend the conversation, or set data.chat_template."
            ) from None

    def _probe(self, *messages: Message, add_generation_prompt: bool = False) -> str:
        """Renders probe messages, with a tool only if the template needs one."""
        try:
            return self._render(Conversation(list(messages)), add_generation_prompt)
        except RenderError:
            return self._render(Conversation(list(messages), _TOOLS), add_generation_prompt)

    @functools.cached_property
    def _wants_arguments_as_text(self) -> bool:
        """Whether a tool call's arguments must be a string, as for DeepSeek's template."""
        for as_text in (False, True):
            with contextlib.suppress(RenderError):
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
        return text[: special.end()] if special else (text.rstrip() or text)

    @functools.cached_property
    def implied_end_of_call(self) -> str:
        """If `ending.is_implied`: the opening of a tool's result, with which the model ends a turn that calls one."""
        with contextlib.suppress(RenderError):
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
        with contextlib.suppress(RenderError):
            calling = self.without_trailer(self._probe(_QUESTION, _CALLING))
            ends += [token[0] for token in self._special.finditer(calling) if token.end() == len(calling)]
        return ends

    @functools.cached_property
    def sought_texts(self) -> list[str]:
        """Texts that may get a message special treatment: all that the template compares, passes on or assigns."""
        nodes = jinja2.nodes
        kept = [assignment.node for assignment in self._program.tree.find_all(nodes.Assign)]
        users = self._program.tree.find_all((nodes.Compare, nodes.Call, nodes.Filter, nodes.Test))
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
        with contextlib.suppress(RenderError):
            text = self._probe(_QUESTION, _ANSWER | dict.fromkeys(REASONING_KEYS, "REASONING"))
            if "REASONING" in text:
                return text.partition("REASONING")[2].partition("ANSWER")[0]
        return None


def stored_templates(folder: Path) -> Templates:
    """The templates in a tokenizer's folder. As in transformers, Jinja files win over the config's field."""
    files = {DEFAULT: folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted((folder / _NAMED_FOLDER).glob("*.jinja"))}
    templates = {name: _read_file(file) for name, file in files.items() if file.is_file()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if not templates and (folder / name).is_file():
            templates = _from_field(folder / name)
    return templates


def chosen_templates(choice: str | None, own: Templates) -> Templates:
    """What `data.chat_template` stands for, given the tokenizer's own."""
    if choice is None:
        return own
    if "{{" in choice or "{%" in choice:
        return {DEFAULT: choice}
    if choice in own:
        return {DEFAULT: own[choice]}
    if choice.lower() in _BUILT_IN:
        return _BUILT_IN[choice.lower()]
    path = Path(choice).expanduser()
    if path.is_file():
        text = _read_file(path)
        templates = _from_field(path) if re.match(r'\s*\{\s*["}]', text) else {DEFAULT: text}
    elif path.is_dir():
        templates = stored_templates(path)
    elif HUB_ID.fullmatch(choice) and not choice.endswith(_FILE_SUFFIXES):
        subject = f"data.chat_template: {choice} is not a file here, and"
        files = ["tokenizer_config.json", *TEMPLATE_FILES]
        templates = stored_templates(download(choice, None, files, subject, tqdm_class=NoProgress))
    else:
        raise UserError(
            f"data.chat_template: there is no file {choice}. Give a Jinja file or text, a tokenizer_config.json, a "
            f"model's folder or Hub id, or one of: {', '.join([*_BUILT_IN, *own])}."
        )
    if not any(source.strip() for source in templates.values()):
        raise UserError(f"data.chat_template: {choice} has no chat template. Name a chat model, or chatml.")
    return templates


def with_defaults(templates: Templates, system: str | None, variables: Mapping[str, Any]) -> Templates:
    """Builds the system text and variables into templates, so that an export is prompted as it was trained.

    Python's `repr` of a JSON value is a Jinja literal.
    """
    lines = [
        f"{{%- if {name} is not defined %}}{{%- set {name} = {value!r} %}}{{%- endif %}}\n"
        for name, value in variables.items()
    ]
    if system:
        lines.append(
            "{%- if messages and messages[0]['role'] != 'system' %}"
            f"{{%- set messages = [{{'role': 'system', 'content': {system!r}}}] + messages %}}{{%- endif %}}\n"
        )
    return {name: "".join(lines) + source for name, source in templates.items()}


def write_templates(folder: Path, templates: Templates) -> dict[str, Any]:
    """Writes the Jinja files, and returns the same as fields of `tokenizer_config.json`, where older readers look."""
    for name, source in templates.items():
        file = folder / ("chat_template.jinja" if name == DEFAULT else f"{_NAMED_FOLDER}/{name}.jinja")
        file.parent.mkdir(exist_ok=True)
        file.write_text(source, encoding="utf-8")
    if templates.keys() == {DEFAULT}:
        return {"chat_template": templates[DEFAULT]}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    return {"chat_template": listed} if listed else {}


def common_length(text: str, other: str) -> int:
    """The length of the common prefix."""
    return len(os.path.commonprefix([text, other]))  # noqa: RUF071


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _read_file(file: Path) -> str:
    if file.stat().st_size > MOST_SOURCE_CHARACTERS:
        raise UserError(
            f"{file} is larger than the limit of {MOST_SOURCE_CHARACTERS:,} bytes for a chat template. "
            "Shorten it, or use another."
        )
    return read_text(file)


def _from_field(file: Path) -> Templates:
    field = read_json_object(file).get("chat_template") or {}
    if isinstance(field, str):
        return {DEFAULT: field}
    if isinstance(field, list) and all(isinstance(entry, dict) for entry in field):
        field = {str(entry.get("name")): entry.get("template") for entry in field}
    if not isinstance(field, dict) or not all(isinstance(source, str) for source in field.values()):
        raise UserError(f"{file}: chat_template must be Jinja text, or a list of {{name, template}}.")
    for name in field:
        if not _FILE_NAME.fullmatch(name):
            raise UserError(f"{file}: a chat template cannot be called {name!r}. Use letters, digits and underscores.")
    return field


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
        call | {"function": call["function"] | {"arguments": to_json(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}
