"""Ollama's Modelfile. Its templates are Go's, so ours is derived from what the Jinja one writes around each turn."""

import re
from collections.abc import Sequence

from jtrain import messages
from jtrain.data.chat import RenderError
from jtrain.data.conversations import Conversation
from jtrain.data.tokenizer import Tokenizer

_MARK = "JTRAINTURN"


def modelfile(gguf_name: str, tokenizer: Tokenizer, stop_ids: Sequence[int], is_chat: bool) -> str:
    template = _go_template(tokenizer) if is_chat else "{{ .Prompt }}"
    # A Modelfile has no escapes. The GGUF file names the stop tokens too.
    texts = (tokenizer.decode([token]) for token in stop_ids)
    stops = (text for text in texts if text.isprintable() and re.fullmatch(r'[^" ]+', text))
    lines = [f"FROM ./{gguf_name}", *([f'TEMPLATE """{template}"""'] if template else [])]
    return "\n".join([*lines, *(f'PARAMETER stop "{text}"' for text in stops), ""])


def _go_template(tokenizer: Tokenizer) -> str | None:
    turns = _around(tokenizer, "user", "assistant", "user")
    if turns is None:
        messages.warn("The chat template could not be put into Ollama's form, so the Modelfile leaves it to Ollama.")
        return None
    opening, after_user, after_reply, before_answer = map(_literal, turns)
    if with_system := _around(tokenizer, "system", "user"):
        before, after = map(_literal, with_system[:2])
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    return (
        opening + "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}' + before_answer + "{{ else }}" + after_user + "{{ end }}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
        + after_reply
        + "{{ end }}{{ end }}{{ end }}"
    )


def _around(tokenizer: Tokenizer, *roles: str) -> list[str] | None:
    """The text before, between and after these turns; None if the template does not take them."""
    assert tokenizer.template is not None
    conversation = Conversation([{"role": role, "content": _MARK} for role in roles])
    try:
        text = tokenizer.template.render(conversation, add_generation_prompt=True)
    except RenderError:
        return None
    pieces = text.removeprefix(tokenizer.decode(tokenizer.start_ids)).split(_MARK)  # Ollama adds the BOS itself
    return pieces if len(pieces) == len(roles) + 1 else None


def _literal(text: str) -> str:
    """As a Go string, so that no text can be taken for an action or end the template."""
    return '{{ "' + "".join(map(_escaped, text)) + '" }}'


def _escaped(character: str) -> str:
    if character.isprintable() and character not in '"\\':
        return character
    if character == "\n":
        return "\\n"
    return "".join(f"\\x{byte:02x}" for byte in character.encode())
