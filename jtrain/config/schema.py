"""Every config key, with its type, default, limits and meaning."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from jtrain.errors import UserError

SAMPLE_DATA = "jtrain:sample"
BYTE_TOKENIZER = "jtrain:bytes"
MUON_MOMENTUM = 0.95
NEW_TOKENS, ROLLOUT_TOKENS, GENERATIONS = 256, 512, 8


@dataclass(frozen=True)
class Rules:
    doc: str
    choices: tuple[str, ...] = ()
    at_least: float | None = None
    above: float | None = None
    below: float | None = None
    aliases: tuple[str, ...] = ()
    is_path: bool = False
    separator: str | None = ","
    """Between the items of a list that is given as one text."""
    booleans: tuple[str, str] | None = None
    """The choices that false and true stand for."""


def key(default: Any, doc: str, **rules: Any) -> Any:
    return dataclasses.field(default=default, metadata={"rules": Rules(doc, **rules)})


@dataclass(frozen=True)
class ArchitectureOverrides:
    hidden_size: int | None = key(None, "Size of the residual stream.", at_least=1)
    num_hidden_layers: int | None = key(None, "Number of layers.", at_least=1, aliases=("num_layers",))
    num_attention_heads: int | None = key(None, "Number of query heads.", at_least=1, aliases=("num_heads",))
    num_kv_heads: int | None = key(None, "Number of key and value heads.", at_least=1, aliases=("num_key_value_heads",))
    head_dim: int | None = key(None, "Size of an attention head.", at_least=2)
    intermediate_size: int | None = key(None, "Inner size of the MLP.", at_least=1)
    vocab_size: int | None = key(None, "Rows of the embedding table.", at_least=2)
    max_position_embeddings: int | None = key(None, "Longest sequence.", at_least=2, aliases=("max_seq_length",))
    rms_norm_eps: float | None = key(None, "Epsilon of the norms.", above=0)
    rope_theta: float | None = key(None, "Base of the rotary frequencies.", above=0)
    use_bias: bool | None = key(None, "Give the attention's projections biases. A Qwen2 without them is a Llama.")
    tie_word_embeddings: bool | None = key(None, "Use the embedding table as the head.")


@dataclass(frozen=True)
class ModelSettings:
    path: str | None = key(None, "A model folder or a Hub id.", is_path=True)
    revision: str | None = key(None, "A branch, tag or commit of a Hub model.")
    init: str = key("pretrained", "Where the first weights come from.", choices=("pretrained", "random"))
    config: str | None = key(None, "A `config.json` to use instead of the one in `model.path`.", is_path=True)
    mode: str = key("transformer", "A language model, or an MLP for regression.", choices=("transformer", "tabular"))
    architecture: ArchitectureOverrides = ArchitectureOverrides()


@dataclass(frozen=True)
class _Source:
    data: str = key(None, "As `data.train`.")
    input_column: str | None = key(None, "As `data.input_column`, for this source.")
    output_column: str | None = key(None, "As `data.output_column`, for this source.")


@dataclass(frozen=True)
class MixturePart(_Source):
    weight: float = key(1.0, "Its share of the sequences, relative to the others'.", above=0)


@dataclass(frozen=True)
class Stage(_Source):
    until_step: int | None = key(None, "Its last step.", at_least=1)


def is_template_variable(name: str) -> bool:
    """Whether a user may set it. The others come from the conversation and the tokenizer."""
    given = ("messages", "tools", "documents", "add_generation_prompt", "strftime_now", "raise_exception")
    return name.isidentifier() and name.isascii() and name not in given and not name.endswith("_token")


@dataclass(frozen=True)
class DataSettings:
    train: str | None = key(None, f"A file, folder, pattern or `hf://` path; or `{SAMPLE_DATA}`.", is_path=True)
    val: str | None = key(None, "The same for validation. The sample brings its own.", is_path=True)
    val_fraction: float = key(0.0, "Share of the training records to validate on instead.", at_least=0, below=1)
    mixture: tuple[MixturePart, ...] = key((), "In place of `train`: a list of `{data, weight}`.", is_path=True)
    tokenizer: str | None = key(
        None, f"A `tokenizer.json`, its folder, or `{BYTE_TOKENIZER}`. Unset: the model's.", is_path=True
    )
    chat_template: str | None = key(
        None,
        "`chatml`, `none`, one of the tokenizer's names, Jinja text or a file of it, a `tokenizer_config.json`, or a "
        "model's folder or Hub id. Unset: the tokenizer's.",
        is_path=True,
    )
    template_vars: dict[str, Any] | None = key(  # noqa: RUF009
        None, "For the chat template, such as `{enable_thinking: false}`."
    )
    system: str | None = key(None, "The system message of each conversation that has none.")
    train_on: str = key(
        "assistant",
        "The targets in a conversation: each assistant turn, only the last, or every token.",
        choices=("assistant", "last", "all"),
    )
    add_tokens: tuple[str, ...] = key((), "Special tokens to add to the tokenizer. Their rows train, also under LoRA.")
    input_column: str | None = key(None, "The field with the prompt; on its own, the one with text or messages.")
    output_column: str | None = key(None, "The field with the reply.")
    encoding: str | None = key(None, "Of the text files, such as `cp1251`. Unset: Unicode or Windows-1252.")
    skip_bad_records: bool = key(False, "Leave out and count a bad record, instead of stopping at it.")
    max_records: int | None = key(None, "Train on only the first so many records of each source.", at_least=1)
    batch_size: int = key(8, "Sequences in a micro-batch, over all devices.", at_least=1)
    seq_len: int = key(1024, "The most tokens in a sequence.", at_least=2, aliases=("max_length",))
    overlong: str = key(
        "drop", "Leave out a conversation longer than `seq_len`, or cut it between turns.", choices=("drop", "split")
    )
    packing: bool = key(True, "Sequence packing: fill each sequence with several records, which cannot see each other.")

    def __post_init__(self) -> None:
        if self.output_column and not self.input_column:
            raise UserError("data.output_column needs data.input_column, the field with the prompt.")
        if self.val and self.val_fraction:
            raise UserError("data.val and data.val_fraction both give validation data. Keep one.")
        for name in self.template_vars or {}:
            if not is_template_variable(name):
                raise UserError(f"data.template_vars cannot set {name!r}. Give a variable such as enable_thinking.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise UserError(f"data.encoding cannot be {self.encoding!r}. Give one such as cp1251 or gbk.") from None


_ADAM_KEYS = ("beta1", "beta2", "eps")
_OPTIMIZER_KEYS = {
    "adamw": _ADAM_KEYS,
    "adam": _ADAM_KEYS,
    "lamb": _ADAM_KEYS,
    "sgd": ("momentum",),
    "rmsprop": ("beta2", "eps", "momentum"),
    "adagrad": ("eps",),
    "muon": (*_ADAM_KEYS, "momentum"),
}


@dataclass(frozen=True)
class OptimizerSettings:
    name: str = key(
        "adamw", "The update rule. `muon` leaves embeddings, norms and biases to AdamW.", choices=tuple(_OPTIMIZER_KEYS)
    )
    lr: float = key(2e-5, "Peak learning rate.", at_least=0)
    beta1: float = key(0.9, "Decay of Adam's mean.", at_least=0, below=1)
    beta2: float = key(0.999, "Decay of the mean square, in Adam and `rmsprop`.", at_least=0, below=1)
    eps: float = key(1e-8, "Added to the denominator.", above=0)
    weight_decay: float = key(
        0.0, "Decoupled in `adamw`, `lamb` and `muon`, else L2. Not on norms or biases.", at_least=0
    )
    momentum: float = key(
        0.0, f"Momentum of `sgd`, `rmsprop` and `muon`, which takes {MUON_MOMENTUM} in place of 0.", at_least=0, below=1
    )

    @property
    def moments(self) -> int:
        """Arrays of state for each matrix."""
        if self.name == "muon":
            return 1
        return sum(name in _OPTIMIZER_KEYS[self.name] for name in ("beta1", "eps")) + bool(self.momentum)

    @property
    def kind_of_state(self) -> str:
        """Checkpoints hold it: a run resumes under any optimiser with the same kind."""
        if _OPTIMIZER_KEYS[self.name] == _ADAM_KEYS:
            return "adam"
        return f"{self.name} with momentum" if self.momentum and self.name != "muon" else self.name

    def __post_init__(self) -> None:
        for name in (*_ADAM_KEYS, "momentum"):
            default = getattr(OptimizerSettings, name)
            if name not in _OPTIMIZER_KEYS[self.name] and getattr(self, name) != default:
                raise UserError(f"optimizer.{name} has no effect on {self.name}. Leave it at {default}.")


_DPO_LOSSES, _GRPO_LOSSES = ("sigmoid", "hinge", "ipo", "robust"), ("dapo", "grpo", "dr_grpo")
_OBJECTIVE_KEYS = {
    "sft": (),
    "dpo": ("beta", "loss", "label_smoothing", "sft_weight", "reference"),
    "simpo": ("beta", "gamma", "label_smoothing", "sft_weight"),
    "orpo": ("beta", "sft_weight"),
    "distill": ("teacher", "quantize_teacher", "beta", "temperature", "on_policy", "sft_weight"),
    "grpo": (
        *("rewards", "reward_weights", "prompts_per_step", "generations", "iterations", "beta", "loss"),
        *("epsilon", "epsilon_high", "scale_rewards", "ratio", "reference"),
    ),
}


@dataclass(frozen=True)
class ObjectiveSettings:
    """Each objective takes only its own keys. The defaults of those that are unset are in `jtrain/objectives/`."""

    name: str = key("sft", "What to train for. Each takes only its own keys.", choices=tuple(_OBJECTIVE_KEYS))
    beta: float | None = key(
        None,
        "Preferences: the scale of the margin; unset, 0.1. `grpo`: the weight of the KL penalty; unset, 0. `distill`: "
        "from 0, the forward KL, to 1, the reverse; unset, 0, or 1 on policy.",
        at_least=0,
    )
    loss: str | None = key(
        None, "`dpo`: unset, `sigmoid`. `grpo`: the divisor; unset, `dapo`.", choices=(*_DPO_LOSSES, *_GRPO_LOSSES)
    )
    label_smoothing: float | None = key(
        None, "`robust` DPO and `simpo`: the share of pairs that are mislabelled. Unset: 0.", at_least=0, below=0.5
    )
    gamma: float | None = key(None, "`simpo`: the target margin. Unset: 0.5.", at_least=0)
    sft_weight: float | None = key(
        None, "Weight of an added cross-entropy, on the chosen replies or the data. Unset: 0; `orpo`, 1.", at_least=0
    )
    reference: str | None = key(
        None, "`dpo`, `grpo`: a run, model, adapter or Hub id to stay near. Unset: the model at step 0.", is_path=True
    )
    teacher: str | None = key(None, "`distill`: a run, model, adapter or Hub id.", is_path=True)
    quantize_teacher: bool | None = key(None, "Hold a dense teacher in double quantised NF4. Unset: as it is stored.")
    temperature: float | None = key(None, "`distill`: divides both models' logits. Unset: 1.", above=0)
    on_policy: bool | None = key(None, "`distill`: train on the student's own samples. Unset: on the data's replies.")
    rewards: tuple[str, ...] = key((), "`grpo`: scorers, named as in `evaluation.metrics`.")
    reward_weights: tuple[float, ...] = key((), "One for each reward. Unset: 1 each.")
    prompts_per_step: int | None = key(
        None, "`grpo`. Unset: `data.batch_size` times `training.gradient_accumulation`.", at_least=1
    )
    generations: int | None = key(None, f"Completions of each prompt: the group. Unset: {GENERATIONS}.", at_least=2)
    iterations: int | None = key(None, "Steps on each rollout. Unset: 1.", at_least=1)
    epsilon: float | None = key(None, "The ratio is clipped this far from 1. Unset: 0.2.", above=0, below=1)
    epsilon_high: float | None = key(None, "The same, above 1. Unset: `epsilon`.", above=0)
    scale_rewards: str | None = key(
        None,
        "Whose standard deviation divides the advantages. Unset: `group`.",
        choices=("group", "batch", "none"),
        booleans=("none", "group"),
    )
    ratio: str | None = key(
        None,
        "An importance ratio for each token, or each sequence (GSPO). Unset: `token`.",
        choices=("token", "sequence"),
    )

    @property
    def given(self) -> dict[str, Any]:
        """The keys that are set, besides the name."""
        return {name: value for name, value in vars(self).items() if name != "name" and value not in (None, ())}

    @property
    def takes_pairs(self) -> bool:
        return self.name in ("dpo", "simpo", "orpo")

    @property
    def samples(self) -> bool:
        """Whether it trains on the model's own completions."""
        return self.name == "grpo" or bool(self.on_policy)

    def __post_init__(self) -> None:
        own = _OBJECTIVE_KEYS[self.name]
        for name in (name for name in self.given if name not in own):
            owners = " and ".join(objective for objective, names in _OBJECTIVE_KEYS.items() if name in names)
            raise UserError(
                f"objective.{name} is a key of {owners}, and objective.name is {self.name}. Unset it, or change the "
                f"name. {self.name} takes {', '.join(own) or 'no key'}."
            )
        losses = _GRPO_LOSSES if self.name == "grpo" else _DPO_LOSSES
        if self.loss not in (None, *losses):
            raise UserError(
                f"objective.loss cannot be {self.loss} under {self.name}. Choose from: {', '.join(losses)}."
            )
        if self.name == "dpo" and self.label_smoothing and self.loss != "robust":
            raise UserError("objective.label_smoothing has an effect on dpo only with objective.loss=robust. Set that.")
        if self.takes_pairs and self.beta == 0:
            raise UserError(f"objective.beta must be above 0 under {self.name}, or no preference would be learnt.")
        if self.name == "distill" and (self.beta or 0) > 1:
            raise UserError(f"objective.beta must be at most 1 under distill, not {self.beta}.")
        if self.on_policy and self.sft_weight:
            raise UserError("objective.sft_weight needs the data's replies, which on_policy replaces. Unset one.")
        if self.name == "grpo" and self.reference and not self.beta:
            raise UserError("objective.reference has no effect on grpo without a KL penalty. Set objective.beta.")


@dataclass(frozen=True)
class DistributedSettings:
    world_size: int | None = key(None, "Number of processes. Unset: the launcher's, or one.", at_least=1)
    rank: int | None = key(None, "This process's number, from 0.", at_least=0)
    local_rank: int | None = key(None, "The one GPU of its host that it takes. Unset: all that it sees.", at_least=0)
    coordinator_addr: str | None = key(None, "`HOST:PORT`, on the host of rank 0.")


@dataclass(frozen=True)
class TrainingSettings:
    output_dir: str = key("runs/default", "The run directory. A run that it holds is resumed.", is_path=True)
    epochs: int | None = key(None, "Passes over the data. Unset: as many as `max_steps` needs, or one.", at_least=1)
    max_steps: int | None = key(None, "Stop after this many steps.", at_least=1)
    warmup_steps: int | None = key(None, "Steps of linear warm-up. Unset: 3%, or none under `constant`.", at_least=0)
    lr_scheduler: str = key(
        "cosine",
        "How the rate falls to zero; `wsd` holds it, then falls linearly over the last fifth.",
        choices=("cosine", "linear", "constant", "wsd"),
    )
    grad_clip: float = key(1.0, "Largest global gradient norm; 0 turns clipping off.", at_least=0)
    gradient_accumulation: int = key(1, "Micro-batches in a step.", at_least=1)
    mixed_precision: str = key(
        "auto",
        "Type of the arithmetic; `auto` is bf16 on a GPU that has it, fp16 on others, and fp32 on a CPU.",
        choices=("auto", "fp32", "bf16", "fp16", "fp8"),
    )
    z_loss: float = key(0.0, "Weight of the squared log-sum-exp of the logits.", at_least=0)
    router_aux_loss_coef: float | None = key(
        None,
        "Weight of the experts' load-balancing loss. Unset: that in `config.json`, if it sets `output_router_logits` "
        "or the model is new; else 0.",
        at_least=0,
    )
    seed: int = key(0, "Seeds new weights and the order of sequences.", at_least=0, below=2**32)
    shuffle: bool = key(True, "Shuffle the sequences in each epoch. Off: the file's order.")
    deterministic: bool = key(False, "Make a GPU repeat its results bit for bit, at some cost in speed. A CPU does.")
    log_interval: int = key(1, "Steps between logged steps.", at_least=1)
    save_interval: int = key(500, "Steps between checkpoints; 0 means none by step.", at_least=0)
    save_minutes: float = key(30.0, "Also save when the last checkpoint is this old; 0 never does.", at_least=0)
    max_checkpoints: int = key(2, "Newest checkpoints to keep, besides the best; 0 keeps all.", at_least=0)
    keep_interval: int = key(0, "Steps between checkpoints that are kept for good; 0 means none.", at_least=0)
    eval_interval: int = key(0, "Steps between validations; 0 means `save_interval`.", at_least=0)
    patience: int = key(
        0, "Early stopping: end after this many validations with no new best; 0 never does.", at_least=0
    )
    profile_interval: int = key(0, "Steps between splits of the time; the first also writes a trace.", at_least=0)
    allow_changed_inputs: bool = key(False, "Resume although the data, its order or the base model has changed.")
    curriculum: tuple[Stage, ...] = key((), "In place of `data.train`: a list of `{data, until_step}`.", is_path=True)
    distributed: DistributedSettings = DistributedSettings()

    def __post_init__(self) -> None:
        *ends, last = [stage.until_step for stage in self.curriculum] or [None]
        if last is not None or None in ends or ends != sorted(set(filter(None, ends))):
            raise UserError(
                "In training.curriculum each until_step must be above the one before, and the last has none."
            )


@dataclass(frozen=True)
class LoraSettings:
    rank: int = key(0, "Rank of the adapters; 0 trains all weights.", at_least=0)
    alpha: float | None = key(None, "The adapter's output is scaled by `alpha / rank`. Unset: twice the rank.", above=0)
    target_modules: tuple[str, ...] = key(
        ("all_linear",), "Projections such as `q_proj`, or `all_linear`, `attention`, `qv`, `mlp`, `experts`."
    )
    use_rslora: bool = key(False, "Scale by `alpha / sqrt(rank)` instead.")
    dropout: float = key(0.0, "Share of an adapter's inputs that are dropped.", at_least=0, below=1)
    lora_plus_ratio: float = key(1.0, "LoRA+: B's learning rate as a multiple of A's.", above=0)
    quantize_base: bool = key(False, "QLoRA: hold the frozen projections in 4-bit NF4.")
    double_quantize: bool = key(False, "Hold NF4's scales in 8 bits: 4.13 bits a weight instead of 4.5.")
    adapter: str | None = key(
        None, "A PEFT adapter folder to start from. It sets rank, alpha and targets.", is_path=True
    )


@dataclass(frozen=True)
class ShardingSettings:
    zero_stage: int = key(
        0, "ZeRO, or FSDP: shard the optimiser's state (1), gradients too (2), weights too (3).", at_least=0, below=4
    )
    within_host: bool = key(False, "Shard within each host and replicate between hosts: less traffic, more memory.")


@dataclass(frozen=True)
class MemorySettings:
    remat: str = key(
        "auto",
        "Gradient checkpointing: recompute no matmul, the MLP's, or all. `auto` takes the fastest that fits.",
        choices=("auto", "none", "selective", "full"),
    )
    offload: str = key(
        "auto",
        "CPU offload of layers' inputs, the optimiser's state, or both and a frozen embedding table. "
        "`auto` offloads only if full recompute does not fit.",
        choices=("auto", "none", "activations", "optimizer", "all"),
    )
    state_dtype: str = key(
        "fp32", "Type of trained matrices and their moments; `bf16` rounds stochastically.", choices=("fp32", "bf16")
    )


@dataclass(frozen=True)
class KernelSettings:
    attention: str = key(
        "auto",
        "`auto` takes the fastest of those that pass their check on the GPU.",
        choices=("auto", "xla", "pallas", "mosaic", "cudnn"),
    )
    nf4: str = key(
        "auto",
        "For a quantised base; `auto` is Pallas on compute capability 8.0 and up.",
        choices=("auto", "xla", "pallas"),
    )
    experts: str = key(
        "auto",
        "The grouped matmul of a mixture of experts; `auto` is Pallas on compute capability 8.0 and up.",
        choices=("auto", "xla", "pallas"),
    )
    fused: str = key(
        "auto",
        "Fused cross-entropy, RMSNorm and SwiGLU in bf16; `auto` takes each that is faster than XLA on the GPU.",
        choices=("auto", "xla", "pallas"),
    )


@dataclass(frozen=True)
class GuardSettings:
    max_non_finite: int = key(10, "End the run after this many steps in a row that are not finite.", at_least=1)
    zclip_z: float = key(2.0, "Clip a gradient whose norm has a higher z-score; 0 never does.", at_least=0)
    outlier_z: float = key(10.0, "Damp a step whose loss or norm has a higher z-score; 0 never does.", at_least=0)
    skip_outliers: bool = key(False, "Skip such a step instead, and with it whatever is rare in the data.")
    spike_factor: float = key(3.0, "Roll back if the loss stays this many times its mean; 0 never does.", at_least=0)
    max_rollbacks: int = key(3, "Rollbacks that may lower the rate or leave out data; 0 ends at a spike.", at_least=0)

    def __post_init__(self) -> None:
        if 0 < self.spike_factor <= 1:
            raise UserError("guards.spike_factor must be above 1, or 0 to turn it off.")
        if self.skip_outliers and not self.outlier_z:
            raise UserError("guards.skip_outliers needs a guards.outlier_z above 0.")


@dataclass(frozen=True)
class GenerationSettings:
    max_new_tokens: int | None = key(
        None, f"The most tokens in an answer. Unset: {NEW_TOKENS}; {ROLLOUT_TOKENS} in a run with rollouts.", at_least=1
    )
    temperature: float | None = key(
        None, "Above 0, answers are sampled. Unset or 0: greedy decoding. Rollouts take 1 if it is unset.", at_least=0
    )
    top_p: float = key(1.0, "Sample from the likeliest tokens that have this probability together.", above=0)
    top_k: int = key(0, "Sample from so many of the likeliest tokens; 0 means all.", at_least=0)
    batch_size: int | None = key(
        None, "Sequences generated at once, over all devices. Unset: as the free memory allows.", at_least=1
    )

    def __post_init__(self) -> None:
        if self.top_p > 1:
            raise UserError(f"generation.top_p must be at most 1, not {self.top_p}.")


@dataclass(frozen=True)
class EvaluationSettings:
    metrics: tuple[str, ...] = key(
        (),
        "Scorers of the answers to the validation prompts: built-in ones such as `exact_match`, or `FILE.py:function`.",
    )
    best: str = key(
        "loss", "What decides `best/` and `training.patience`: `loss`, or the highest `token_accuracy` or metric."
    )
    max_records: int | None = key(None, "Take the metrics on only the first so many validation records.", at_least=1)


@dataclass(frozen=True)
class TrackingSettings:
    experiment: str = key("default", "The name under which `jtrain runs` groups this run.")
    tensorboard: bool = key(True, "Write curves to `tensorboard/` in the run directory.")
    wandb_project: str | None = key(None, "Also log to this Weights & Biases project. Needs the extra `wandb`.")
    sample_prompts: tuple[str, ...] = key((), "Prompts that the model answers at each validation.", separator=None)
    sample_tokens: int = key(64, "The most tokens in such an answer.", at_least=1)


@dataclass(frozen=True)
class Settings:
    """A checked, immutable config."""

    model: ModelSettings = ModelSettings()
    data: DataSettings = DataSettings()
    optimizer: OptimizerSettings = OptimizerSettings()
    training: TrainingSettings = TrainingSettings()
    lora: LoraSettings = LoraSettings()
    sharding: ShardingSettings = ShardingSettings()
    memory: MemorySettings = MemorySettings()
    kernels: KernelSettings = KernelSettings()
    guards: GuardSettings = GuardSettings()
    tracking: TrackingSettings = TrackingSettings()
    generation: GenerationSettings = GenerationSettings()
    evaluation: EvaluationSettings = EvaluationSettings()
    objective: ObjectiveSettings = ObjectiveSettings()

    @property
    def max_new_tokens(self) -> int:
        return self.generation.max_new_tokens or (ROLLOUT_TOKENS if self.objective.samples else NEW_TOKENS)

    def __post_init__(self) -> None:
        if self.data.mixture and self.training.curriculum:
            raise UserError("data.mixture and training.curriculum both name the training data. Keep one.")
        if self.training.mixed_precision == "fp8" and self.lora.quantize_base:
            raise UserError("FP8 matmuls need dense weights. Turn off lora.quantize_base, or use mixed_precision=auto.")
        if self.memory.state_dtype == "bf16" and (self.lora.rank or self.lora.adapter):
            raise UserError("memory.state_dtype=bf16 is for full training. Adapters are small, and stay in fp32.")
        if self.model.revision and not self.model.path:
            raise UserError("model.revision needs a Hub id in model.path.")
        if (self.lora.rank or self.lora.adapter) and self.model.init == "random":
            raise UserError(
                "LoRA adapts a saved model, and model.init=random has none that PEFT could load the adapter onto. "
                "Set lora.rank=0, or set model.init=pretrained with a model.path."
            )
