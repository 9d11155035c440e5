"""Tokenizers as their families lay them out, and runs as format 1 stored them."""

import json

import tokenizers
from tokenizers import pre_tokenizers

SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|begin|>"]
TEXT = "It's 1234567  99 cafe\u0301s,\n\nthe <tide> is high<|im_end|> the end.\n"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def write_tokenizer(folder, style, **config):
    """284 tokens, learnt from `TEXT`, of which the last four are `SPECIAL`. Each style splits `TEXT` in its own way."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=style != "unsplit")
    if style in ("qwen", "llama"):
        pattern = _WORDS + (r"\p{N}" if style == "qwen" else r"\p{N}{1,3}") + _REST
        split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    if style == "qwen":
        backend.normalizer = tokenizers.normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([TEXT, "1234567 " * 3, "assistant system user"], trainer)
    backend.add_special_tokens(SPECIAL)
    if style == "llama":
        backend.post_processor = tokenizers.processors.TemplateProcessing("<|begin|> $A", None, [("<|begin|>", 283)])
    folder.mkdir(exist_ok=True)
    backend.save(str(folder / "tokenizer.json"))
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def decoder_entry(text, **flags):
    usual = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"content": text, **usual, **flags}


def edit_json(file, without=(), **changes):
    fields = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({name: value for name, value in fields.items() if name not in without}))


def store_in_format_1(run):
    """Gives a run's assets the faults that format 1 copied from a base: none of this was followed in training."""
    edit_json(
        run / "assets/tokenizer_config.json",
        without=["jtrain_format_version", "trust_remote_code", "model_input_names"],
        tokenizer_class="TokenizersBackend",
        extra_special_tokens=["<|im_start|>", "the"],
        added_tokens_decoder={"284": decoder_entry("high")},
        sep_token="end",
    )
    edit_json(run / "assets/config.json", without=["rope_scaling"], is_causal=False, logit_scale=2)
