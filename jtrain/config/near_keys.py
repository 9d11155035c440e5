"""What someone who wrote an unknown config key may have meant."""

import difflib
from collections.abc import Collection

# The names that transformers, TRL, PEFT, Axolotl, LLaMA-Factory, torchtune and nanoGPT have for our keys.
_PEERS_NAMES = {
    "model.path": "model_name_or_path model_name model_id base_model pretrained_model_name_or_path",
    "data.train": "dataset datasets dataset_name dataset_path train_dataset train_file data_files data_path",
    "data.val": "eval_dataset validation_file test_datasets val_dataset validation",
    "data.val_fraction": "val_set_size val_size test_size validation_split split_dataset_ratio",
    "data.seq_len": "max_length max_seq_length max_seq_len sequence_len cutoff_len block_size context_length",
    "data.batch_size": "per_device_train_batch_size micro_batch_size train_batch_size",
    "data.packing": "sample_packing neat_packing packed",
    "data.train_on": "train_on_inputs train_on_input train_on_prompt mask_history roles_to_train "
    "assistant_only_loss completion_only_loss",
    "data.max_records": "max_samples max_train_samples",
    "data.system": "system_prompt default_system default_system_message new_system_prompt",
    "data.template_vars": "chat_template_kwargs enable_thinking",
    "data.chat_template": "template chat_template_path chat_template_jinja",
    "data.overlong": "truncation_strategy excess_length_strategy",
    "data.input_column": "dataset_text_field text_column field_messages",
    "data.add_tokens": "tokens add_special_tokens additional_special_tokens",
    "optimizer.name": "optim",
    "optimizer.lr": "learning_rate max_lr peak_lr",
    "optimizer.beta1": "adam_beta1 betas",
    "optimizer.beta2": "adam_beta2",
    "optimizer.eps": "adam_epsilon epsilon",
    "training.epochs": "num_train_epochs num_epochs max_epochs",
    "training.max_steps": "max_iters num_steps steps total_steps",
    "training.warmup_steps": "warmup_iters num_warmup_steps warmup",
    "training.lr_scheduler": "lr_scheduler_type scheduler lr_schedule",
    "training.grad_clip": "max_grad_norm clip_grad_norm gradient_clipping",
    "training.gradient_accumulation": "gradient_accumulation_steps grad_accum",
    "training.mixed_precision": "bf16 fp16 dtype torch_dtype precision",
    "training.output_dir": "out_dir save_dir checkpoint_dir",
    "training.log_interval": "logging_steps log_every_n_steps",
    "training.save_interval": "save_steps",
    "training.eval_interval": "eval_steps",
    "training.max_checkpoints": "save_total_limit",
    "training.patience": "early_stopping_patience early_stopping_steps",
    "lora.rank": "r lora_r lora_rank",
    "lora.alpha": "lora_alpha",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules lora_target",
    "lora.lora_plus_ratio": "loraplus_lr_ratio",
    "lora.quantize_base": "load_in_4bit quantization_bit",
    "lora.double_quantize": "bnb_4bit_use_double_quant double_quantization",
    "lora.adapter": "adapter_name_or_path lora_model_dir",
    "sharding.zero_stage": "deepspeed fsdp",
    "memory.remat": "gradient_checkpointing activation_checkpointing enable_activation_checkpointing",
    "kernels.attention": "attn_implementation flash_attention flash_attn",
    "tracking.wandb_project": "report_to",
    "tracking.experiment": "run_name",
}
# Those that no key of ours stands for.
_PEERS_FEATURES = {
    "min_lr min_lr_rate min_lr_ratio lr_min cosine_min_lr_ratio": (
        "The learning rate has no floor: it falls to zero, unless training.lr_scheduler is constant."
    ),
    "warmup_ratio": "Give the warm-up in steps, with training.warmup_steps. Unset, it is 3% of the run.",
    "resume_from_checkpoint resume": "A run in training.output_dir is resumed without it.",
    "save_strategy eval_strategy evaluation_strategy": (
        "Give the steps with training.save_interval and training.eval_interval."
    ),
    "use_dora load_in_8bit modules_to_save neftune_noise_alpha label_smoothing_factor": "jtrain does not have it.",
}
_ADVICE = {name: f"Did you mean {key}?" for key, names in _PEERS_NAMES.items() for name in names.split()}
_ADVICE |= {name: advice for names, advice in _PEERS_FEATURES.items() for name in names.split()}
_NEAR = 0.8


def advice_on(name: str, keys: Collection[str]) -> str:
    """A sentence about the unknown key `name`. Sections do not count as likeness: all keys of one would be near."""
    section, _, leaf = name.rpartition(".")
    if leaf in _ADVICE:
        return _ADVICE[leaf]
    siblings = [key for key in keys if key.rpartition(".")[0] == section]
    misplaced = [key for key in keys if key.endswith(f".{leaf}")]
    if misplaced:
        return f"Did you mean {difflib.get_close_matches(name, misplaced, n=1, cutoff=0)[0]}?"
    for candidates in (siblings, keys):
        by_leaf = {key.rpartition(".")[2]: key for key in candidates}
        if nearest := difflib.get_close_matches(leaf, by_leaf, n=1, cutoff=_NEAR):
            return f"Did you mean {by_leaf[nearest[0]]}?"
    if siblings:
        return f"The keys of {section} are: {', '.join(key.rpartition('.')[2] for key in siblings)}."
    return f"The sections are: {', '.join(dict.fromkeys(key.partition('.')[0] for key in keys))}."
