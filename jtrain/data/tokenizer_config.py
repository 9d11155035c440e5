"""`tokenizer_config.json` and its older companions, read and written to agree with transformers 4 and 5.

Each version changes `tokenizer.json` while loading it, by rules that depend on the tokenizer's class. Loading follows
the rules that they share, and otherwise the file. Saving puts all of it into the file, and names the generic class.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tokenizers

from jtrain import messages
from jtrain.errors import UserError
from jtrain.files import read_json_object

CONFIG_FILE = "tokenizer_config.json"
TOKENIZER_FILES = ["tokenizer.json", CONFIG_FILE, "special_tokens_map.json", "added_tokens.json"]

USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
_FORMAT_FIELD = "jtrain_format_version"
"""Format 1, which has no such field, copied the base's config whether or not training had followed it."""
_STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FORMAT_1_NAMES = ("bos_token", "eos_token", "pad_token", "unk_token")
_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_CLASS_DEFAULTS = {
    "Qwen2Tokenizer": dict.fromkeys(("eos_token", "unk_token", "pad_token"), "<|endoftext|>"),
    "GPT2Tokenizer": dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"),
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
}
# They make transformers change the tokenizer, or name files and code that an export does not have.
_NOT_COPIED = (
    *("add_eos_token", "legacy", "from_slow", "split_special_tokens", "fix_mistral_regex", "trust_remote_code"),
    *("auto_map", "backend", "processor_class", "name_or_path", "is_local", "local_files_only", "vocab_size"),
    *("tokenizer_file", "vocab_file", "merges_file", "special_tokens_map_file", "model_specific_special_tokens"),
)
_QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN3_5_PATTERN = _QWEN_PATTERN.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_IMPOSED_PATTERNS = {"qwen2": _QWEN_PATTERN, "qwen3_5_text": QWEN3_5_PATTERN, "qwen3_5_moe_text": QWEN3_5_PATTERN}


def is_format_1(folder: Path) -> bool:
    """Whether a folder that jtrain wrote has its tokenizer in format 1."""
    return _FORMAT_FIELD not in _read_if_there(folder / CONFIG_FILE)


def first_known(backend: tokenizers.Tokenizer, texts: Iterable[str]) -> str | None:
    return next((text for text in texts if backend.token_to_id(text) is not None), None)


def _text(token: Any) -> str | None:
    """A token is stored as its text, or as an object with its flags."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) and text else None


def named_tokens(config: Mapping[str, Any]) -> dict[str, str]:
    """The tokens that a chat template sees as variables, such as `eos_token` or a model's own `image_token`."""
    fields = {name: config.get(name) for name in (*_STANDARD_NAMES, *config) if name.endswith("_token")}
    if isinstance(config.get("extra_special_tokens"), dict):
        fields |= config["extra_special_tokens"]
    texts = {name: _text(token) for name, token in fields.items()}
    return {name: text for name, text in texts.items() if text}


def _listed_tokens(config: Mapping[str, Any]) -> list[str]:
    texts = [_text(token) for name in _LISTS if isinstance(config.get(name), list) for token in config[name]]
    return [text for text in dict.fromkeys(texts) if text]


def _read_config(folder: Path) -> dict[str, Any]:
    """`tokenizer_config.json`, with what older layouts keep in `special_tokens_map.json`."""
    config, tokens = _read_if_there(folder / CONFIG_FILE), _read_if_there(folder / "special_tokens_map.json")
    if "added_tokens_decoder" in config:  # transformers then ignores the map, but training needs an end token
        return {name: token for name, token in tokens.items() if name == "eos_token"} | config
    listed = list(dict.fromkeys([*_listed_tokens(config), *_listed_tokens(tokens)]))
    return config | tokens | {"additional_special_tokens": listed}


def read_format_1_config(folder: Path) -> dict[str, Any]:
    """The config without the named tokens that the run's templates did not see."""
    config = _read_if_there(folder / CONFIG_FILE)
    unseen = {*named_tokens(config), "extra_special_tokens"} - set(_FORMAT_1_NAMES)
    return {name: value for name, value in config.items() if name not in unseen}


def _read_if_there(file: Path) -> dict[str, Any]:
    return read_json_object(file) if file.is_file() else {}


def _class_name(config: Mapping[str, Any]) -> str:
    return str(config.get("tokenizer_class")).removesuffix("Fast")


def apply_config(backend: tokenizers.Tokenizer, file: Path, rows: int | None) -> tuple[bool, dict[str, Any]]:
    """Gives `backend` the tokens and options of the files beside its `file`, but no token without a row in the model.

    Returns whether that changed it, and the config with its class's defaults.
    """
    config = _read_config(file.parent)
    defaults = _CLASS_DEFAULTS.get(_class_name(config), {})
    config = {name: text for name, text in defaults.items() if backend.token_to_id(text) is not None} | config
    if not _text(config.get("eos_token")):
        config["eos_token"] = first_known(backend, USUAL_END_TOKENS)

    changed = _set_prefix_space(backend, config)
    size, no_room = backend.get_vocab_size(), []
    for token in _tokens_to_add(backend, config, file.parent):
        is_new = backend.token_to_id(token.content) is None
        if is_new and rows is not None and size >= rows:
            no_room.append(token.content)
            continue
        backend.add_tokens([token])
        size, changed = size + int(is_new), True
    if no_room:
        messages.warn(
            f"{file.parent} names tokens that neither its tokenizer.json nor the model has: {', '.join(no_room[:5])}. "
            "Each stays plain text, unless data.add_tokens lists it."
        )
    _warn_of_options_not_followed(backend, config, file)
    return changed, config


def _set_prefix_space(backend: tokenizers.Tokenizer, config: Mapping[str, Any]) -> bool:
    """Follows `add_prefix_space` for the classes where both versions do, and returns whether it had to."""
    splitter, wanted = backend.pre_tokenizer, config.get("add_prefix_space")
    if _class_name(config) not in ("GPT2Tokenizer", "Qwen2Tokenizer") or not isinstance(wanted, bool):
        return False
    if not isinstance(splitter, tokenizers.pre_tokenizers.ByteLevel) or splitter.add_prefix_space == wanted:
        return False
    splitter.add_prefix_space = wanted
    return True


def _tokens_to_add(backend: tokenizers.Tokenizer, config: Mapping[str, Any], folder: Path) -> list[Any]:
    """Tokens that `tokenizer.json` lacks or has with other flags, in the order that gives them transformers' ids."""
    present = {token.content: token for token in backend.get_added_tokens_decoder().values()}
    special = list(dict.fromkeys([*named_tokens(config).values(), *_listed_tokens(config)]))
    has_decoder = "added_tokens_decoder" in config
    try:
        if has_decoder:
            numbered = {int(number): entry for number, entry in (config["added_tokens_decoder"] or {}).items()}
        else:
            older = _read_if_there(folder / "added_tokens.json")
            numbered = {
                int(number): {"content": text, "special": text in special}
                for text, number in older.items()
                if text not in present
            }
        tokens = {entry["content"]: _token(entry) for _, entry in sorted(numbered.items())}
        with_flags = {_text(value): value for value in config.values() if isinstance(value, dict)}
        for text in special:
            if text not in present and text not in tokens:
                tokens[text] = _token(with_flags.get(text, {"content": text}) | {"special": True})
    except (AttributeError, KeyError, TypeError, ValueError):
        where = f"added_tokens_decoder in {folder / CONFIG_FILE}" if has_decoder else folder / "added_tokens.json"
        raise UserError(f"{where} is not a table of tokens and their ids. Download or copy it again.") from None
    return [token for text, token in tokens.items() if text not in present or _entry(present[text]) != _entry(token)]


def _token(entry: Mapping[str, Any]) -> tokenizers.AddedToken:
    return tokenizers.AddedToken(entry["content"], **{name: entry[name] for name in _FLAGS if name in entry})


def _entry(token: tokenizers.AddedToken) -> dict[str, Any]:
    return {name: getattr(token, name) for name in ("content", *_FLAGS)}


def start_ids(backend: tokenizers.Tokenizer) -> list[int]:
    """What its post-processor puts before a text."""
    probe = backend.encode("a")
    return probe.ids[: probe.special_tokens_mask.index(0)] if 0 in probe.special_tokens_mask else []


def _warn_of_options_not_followed(backend: tokenizers.Tokenizer, config: Mapping[str, Any], file: Path) -> None:
    if config.get("split_special_tokens"):
        messages.warn(f"{file.parent} sets split_special_tokens. Training and its exports keep special tokens whole.")
    if _class_name(config) == "LlamaTokenizer" and "add_bos_token" in config:
        backend.no_padding()
        adds_bos = bool(start_ids(backend))
        if bool(config["add_bos_token"]) != adds_bos:
            messages.note(
                f"{file} starts plain text {'with' if adds_bos else 'without'} a BOS, against add_bos_token in its "
                "config. Training and its exports follow the file, as transformers 5 does."
            )


def portable_config(
    definition: str, config: Mapping[str, Any], added: Mapping[int, Any], adds_bos: bool, model_type: str | None
) -> dict[str, Any]:
    """A `tokenizer_config.json` under which transformers 4 and 5 use `definition` as it is. `added` are its tokens."""
    parts, texts, all_named = json.loads(definition), {token.content for token in added.values()}, named_tokens(config)
    # transformers would add any other that is named.
    named = {name: text for name, text in all_named.items() if text in texts or name == "eos_token"}
    written = {name: value for name, value in config.items() if name not in (*_NOT_COPIED, *_LISTS, *all_named)}
    written |= {
        _FORMAT_FIELD: 2,
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],  # version 4 adds token_type_ids, which generate refuses
        "add_bos_token": adds_bos,
        "add_prefix_space": bool((parts.get("pre_tokenizer") or {}).get("add_prefix_space")),
        "added_tokens_decoder": {str(number): _entry(token) for number, token in sorted(added.items())},
        "additional_special_tokens": [text for text in _listed_tokens(config) if text in texts],
        **dict.fromkeys(_FORMAT_1_NAMES),  # an absent one would get the default of Qwen's class
        **named,
    }
    own = {name: text for name, text in named.items() if name not in _STANDARD_NAMES}
    if own:
        written["extra_special_tokens"] = own  # a list here, as version 5 writes it, does not load in version 4
    if model_type in _IMPOSED_PATTERNS and not _is_qwens_pipeline(parts, _IMPOSED_PATTERNS[model_type]):
        # Beside such a config, version 5 takes only the vocabulary and the merges from the file, whatever the class.
        # This field makes it take the whole file. It lets no code run: only the caller's argument can do that.
        written["trust_remote_code"] = True
    return written


def _is_qwens_pipeline(parts: Mapping[str, Any], expected: str) -> bool:
    model, steps = parts["model"], (parts.get("pre_tokenizer") or {}).get("pretokenizers")
    options = ("dropout", "unk_token", "continuing_subword_prefix", "end_of_word_suffix", "byte_fallback")
    if model.get("type") != "BPE" or any(model.get(name) for name in (*options, "ignore_merges")):
        return False
    if parts.get("normalizer") != {"type": "NFC"} or (parts.get("decoder") or {}).get("type") != "ByteLevel":
        return False
    match steps:
        case [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False},
            {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False},
        ]:
            return pattern == expected
    return False
