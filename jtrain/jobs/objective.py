"""From a config to its objective, refusing the keys that the objective would ignore."""

from jtrain import messages
from jtrain.config.keys import with_values
from jtrain.config.schema import DataSettings, GuardSettings, Settings
from jtrain.errors import UserError
from jtrain.models.architecture import Architecture
from jtrain.objectives import Objective
from jtrain.objectives.balance import Balance
from jtrain.objectives.distillation import Distillation
from jtrain.objectives.grpo import Grpo
from jtrain.objectives.next_token import NextToken
from jtrain.objectives.preference import Preference
from jtrain.objectives.token_loss import LossFunction, TokenLoss
from jtrain.sampling.rollouts import rollout_temperature


def make_objective(settings: Settings, loss: LossFunction | None = None, vocabulary: int | None = None) -> Objective:
    """`vocabulary` is the tokenizer's size, if one has been read."""
    objective = settings.objective
    if objective.name == "sft":
        return _supervised(settings, loss)
    if loss is not None:
        raise UserError(f"loss= replaces the loss of sft, and objective.name is {objective.name}. Keep one.")
    _require_effect(settings)
    if objective.takes_pairs:
        return Preference.of(objective)
    if objective.name == "distill":
        if not objective.teacher:
            raise UserError("Distillation needs objective.teacher: a run, a model or adapter folder, or a Hub id.")
        return Distillation.of(objective, vocabulary)
    if settings.generation.temperature == 0 or settings.generation.top_k == 1:
        raise UserError(
            "GRPO needs completions that differ, and greedy decoding gives one. Unset generation.temperature and "
            "generation.top_k, or raise them."
        )
    return Grpo.of(objective, rollout_temperature(settings), settings.max_new_tokens)


def make_balance(settings: Settings, arch: Architecture) -> Balance | None:
    """None without experts. A new model's routers would collapse without the loss."""
    if arch.experts is None:
        return None
    weight = settings.training.router_aux_loss_coef
    is_on = arch.experts.asks_for_balance or settings.model.init == "random"
    return Balance(arch, weight if weight is not None else arch.experts.balance_weight if is_on else 0)


def _supervised(settings: Settings, loss: LossFunction | None) -> Objective:
    if loss is None:
        return NextToken(settings.training.z_loss)
    if not callable(loss):
        raise UserError(f"loss must be a function of log_probs and a batch, not {loss!r}.")
    if settings.training.z_loss:
        raise UserError("training.z_loss is a part of the built-in loss, which loss= replaces. Set it to 0.")
    return TokenLoss(loss)


def _require_effect(settings: Settings) -> None:
    objective, data, guards = settings.objective, settings.data, settings.guards
    is_set = {"training.z_loss": settings.training.z_loss != 0}
    if objective.takes_pairs or objective.samples:
        is_set["data.overlong"] = data.overlong != DataSettings.overlong
        is_set["data.train_on"] = data.train_on == "all" or (objective.samples and data.train_on == "last")
    for name in guards_turned_off(settings):
        is_set[f"guards.{name}"] = getattr(guards, name) not in (0, getattr(GuardSettings, name))
    for name in (name for name in is_set if is_set[name]):
        raise UserError(f"{name} has no effect under objective.name={objective.name}. Unset it.")
    if objective.prompts_per_step and settings.training.gradient_accumulation > 1:
        messages.warn(
            "training.gradient_accumulation has no effect beside objective.prompts_per_step. A step takes as many "
            "micro-batches as its completions fill."
        )


def guards_turned_off(settings: Settings) -> tuple[str, ...]:
    """GRPO's loss is noise around 0, and its gradient's norm follows the share of groups that have a signal.

    And a spike in any sampled loss cannot be tried again under earlier weights, which would sample other data.
    """
    if settings.objective.name == "grpo":
        return "spike_factor", "zclip_z", "outlier_z", "skip_outliers"
    return ("spike_factor",) if settings.objective.samples else ()


def guards_in_use(settings: Settings) -> GuardSettings:
    return with_values(settings.guards, dict.fromkeys(guards_turned_off(settings), 0))
