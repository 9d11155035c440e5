"""The fields that a `config.json` may have. One that is not here might change what the model computes."""

from collections.abc import Mapping
from typing import Any

_READ = """
    model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads
    head_dim max_position_embeddings rms_norm_eps initializer_range tie_word_embeddings attention_bias mlp_bias
    rope_theta rope_scaling rope_parameters layer_types use_sliding_window sliding_window max_window_layers
    hidden_act attention_dropout partial_rotary_factor quantization_config dtype torch_dtype
"""
_BOOKKEEPING = """
    architectures name_or_path model_name tokenizer_class prefix finetuning_task task_specific_params problem_type
    id2label label2id num_labels transformers.js_config transformers_weights is_llama_config max_sequence_length
    seq_length model_max_length tokenizer_padding_side tokenizer_model_max_length
"""
_HOW_IT_RUNS = """
    use_cache return_dict output_attentions output_hidden_states torchscript use_bfloat16 tf_legacy_loss pretraining_tp
    chunk_size_feed_forward gradient_checkpointing attn_implementation use_flash_attn use_flash_attention_2 is_decoder
    tie_encoder_decoder
"""
_GENERATION = """
    max_length min_length max_new_tokens do_sample early_stopping num_beams num_beam_groups diversity_penalty
    temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size bad_words_ids
    encoder_no_repeat_ngram_size num_return_sequences output_scores return_dict_in_generate remove_invalid_values
    exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
"""
# In official releases of Qwen2.5 and SmolLM2, and not read by transformers.
_LEFT_OVER = "use_mrope dual_chunk_attention_config rope_interleaved"
_KNOWN = frozenset(f"{_READ} {_BOOKKEEPING} {_HOW_IT_RUNS} {_GENERATION} {_LEFT_OVER}".split())

ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "is_causal": True,
    "is_encoder_decoder": False,
    "add_cross_attention": False,
}
"""Fields that transformers follows, and the one value of each that is supported."""


def unsupported_fields(config: Mapping[str, Any]) -> list[str]:
    """Those that are set, and are neither understood nor known to be harmless."""

    def is_supported(name: str, value: Any) -> bool:
        if name in ONLY_VALUE:
            return value == ONLY_VALUE[name]
        return name in _KNOWN or name.startswith(("_", "unsloth")) or name.endswith(("_token_id", "_version"))

    return [name for name, value in config.items() if value not in (None, {}, []) and not is_supported(name, value)]
