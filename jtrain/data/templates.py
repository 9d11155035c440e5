"""Where chat templates come from, and how they are stored beside a tokenizer."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jtrain.data.sandbox import MOST_SOURCE_CHARACTERS
from jtrain.download import HUB_ID, NoProgress, download
from jtrain.errors import UserError
from jtrain.files import read_json_object, read_text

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


def stored_templates(folder: Path) -> Templates:
    """Those of a tokenizer's folder. As in transformers, Jinja files take the place of the config's field."""
    files = {DEFAULT: folder / "chat_template.jinja"}
    files |= {file.stem: file for file in sorted((folder / _NAMED_FOLDER).glob("*.jinja"))}
    templates = {name: _read_file(file) for name, file in files.items() if file.is_file()}
    for name in ("tokenizer_config.json", "chat_template.json"):
        if not templates and (folder / name).is_file():
            templates = _from_field(folder / name)
    return templates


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
    if odd := [name for name in field if not _FILE_NAME.fullmatch(name)]:
        raise UserError(f"{file}: a chat template cannot be called {odd[0]!r}. Use letters, digits and underscores.")
    return field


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
    """Templates that supply these themselves, so that an exported model is prompted as it was trained.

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
