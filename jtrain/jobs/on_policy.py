"""Training on the model's own completions: GRPO, and on-policy distillation.

Before a step, the sampler runs on the weights that train. Its KV cache is gone before the step's activations come.
"""

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import numpy as np

from jtrain import messages
from jtrain.data.batches import StepData
from jtrain.data.packing import Batch, Work
from jtrain.data.preprocess import Transform
from jtrain.data.prompts import Prompt
from jtrain.events import Event, make_event
from jtrain.files import digest
from jtrain.jobs.answers import Answerer, shown_prompt
from jtrain.jobs.language import LanguageJob
from jtrain.jobs.prompt_set import Prompts, PromptSet
from jtrain.jobs.rewards import Rewards, length_scalars
from jtrain.messages import counted
from jtrain.objectives.balance import LOAD_SCALARS
from jtrain.objectives.grpo import Grpo, differs
from jtrain.parallel import processes
from jtrain.parameters import Weights
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.resume import Progress
from jtrain.sampling.rollouts import Group, Reply, RolloutShape, prompts_per_step
from jtrain.sampling.scheduler import Completion, NotFiniteError
from jtrain.sampling.scorers import RewardContext, Scores, column_names
from jtrain.stored import StoredAs, from_stored, to_stored
from jtrain.train.job import Sampled
from jtrain.train.metrics import Evaluation, Scored
from jtrain.train.step import TrainState

_Scalars = Callable[[dict[str, Any]], dict[str, Any]]

_TRAINING, _VALIDATION = 1, 2  # streams of random numbers
_SHOWN_EVERY, _SHOWN_COMPLETIONS, _SHOWN_CHARACTERS = 10, 8, 2000


@dataclass
class Rollout:
    """A step's completions, a group after another. A checkpoint between two of its iterations holds it."""

    key: Annotated[str, StoredAs("key")]
    """Of its place in the data, and of how it was sampled."""
    answers: Annotated[list[list], StoredAs("answers")]
    """Each one's ids and finish reason."""
    log_probs: Annotated[list[list[float]], StoredAs("log_probs")]
    scores: Annotated[dict[str, Scores], StoredAs("scores")]
    logged: Annotated[dict[str, float], StoredAs("logged")]
    """By the rewards themselves."""


def complete(
    answerer: Answerer,
    weights: Weights,
    prompts: Sequence[Prompt],
    shape: RolloutShape,
    seed: tuple[int, ...],
    free_bytes: int | None = None,
) -> list[Completion]:
    """A group for each prompt. The draws follow from the seeds alone, on any number of devices."""
    settings = shape.settings
    generation = dataclasses.replace(settings.generation, max_new_tokens=settings.max_new_tokens)
    requests = [
        request._replace(
            max_new_tokens=min(request.max_new_tokens, settings.data.seq_len - len(request.prompt)),
            seed=(*request.seed, *seed),
        )
        for request in answerer.requests(prompts, generation, settings.training.seed, shape.generations)
    ]
    bounds = None if free_bytes is None else shape.bounds(free_bytes)
    completions = answerer.sampler.generate(weights, requests, shape.choice, generation.batch_size, bounds)
    return sorted(completions, key=lambda completion: completion.number)


def sampled_batches(
    answerer: Answerer, weights: Weights, prompts: Sequence[Prompt], shape: RolloutShape
) -> Iterator[Batch]:
    """For a `Validator`: one completion of each prompt, with the same draws at every validation."""
    completions, size = complete(answerer, weights, prompts, shape, (0, _VALIDATION)), prompts_per_step(shape.settings)
    groups = [Group(prompt.ids, [Reply(each.ids)]) for prompt, each in zip(prompts, completions, strict=True)]
    for first in range(0, len(groups), size):
        batch, micro_batches = shape.batch(groups[first : first + size], (), 0)
        for index in range(micro_batches):
            yield jax.tree.map(lambda x, index=index: x[index : index + 1], batch)


class OnPolicyJob(LanguageJob):
    """Its batches are prompts, until `sample` has made completions of them."""

    _data: PromptSet
    _train: Prompts
    _val: Prompts | None

    def _read_data(self, transform: Transform | None) -> None:
        self._data = data = PromptSet(self.settings, self._model.files, transform, self._date)
        self._train, self._val, self.batches = data.train, data.val, data.batches()
        self._longest_prompt = max(int(prompts.lengths.max()) for prompts in (data.train, data.val) if prompts)
        settings, generation = self.settings, self.settings.generation
        self._val_scope = [settings.max_new_tokens, generation.temperature, generation.top_p, generation.top_k]
        self._val_scope += [settings.evaluation.max_records]
        self._validated: Scored | None = None
        if isinstance(self._objective, Grpo):
            self._check_rewards()

    def _check_rewards(self) -> None:
        columns = column_names(prompt for part in (self._train, self._val) if part for prompt in part.all)
        self._scorers = [dataclasses.replace(x, columns=columns) if x.is_reward else x for x in self._scorers]
        self._reward_scorers = [scorer for scorer in self._scorers if scorer.is_reward]
        self._rewards = Rewards(self.settings, [scorer.name for scorer in self._reward_scorers])
        self._val_scope += [self._rewards.weights, [scorer.version for scorer in self._reward_scorers]]
        for scorer in self._reward_scorers:
            scorer.require_suited(self._train.all)
            unscored = scorer.without_reference(self._train.all)
            if unscored:
                messages.warn(
                    f"{len(unscored):,} training records have no reply that {scorer.name} can compare with, so it "
                    f"teaches nothing on them. The first is {unscored[0].place}."
                )

    def _own_identity(self, checkpoint: Checkpoint | None) -> dict[str, Any]:
        """The rewards may change on a resume, since one that has failed must be mended."""
        identity = super()._own_identity(checkpoint)
        if self._reward_scorers:
            read = hashlib.sha256()
            for prompt in self._train.all:
                read.update(str(sorted(prompt.fields.items())).encode(errors="backslashreplace"))
            versions = [[scorer.name, scorer.version] for scorer in self._reward_scorers]
            identity["rewards"] = {"versions": versions, "columns": read.hexdigest()[:32]}
        return identity

    @property
    def _shape(self) -> RolloutShape:
        assert self._built.rollouts is not None
        return self._built.rollouts

    def sample(self, state: TrainState, data: StepData, progress: Progress) -> Sampled:
        (prompts, cursor, iteration), settings = data.batch, self.settings
        how = dataclasses.replace(settings.generation, batch_size=None), settings.data.seq_len, self._shape.generations
        key = digest(cursor, len(prompts), str(how), [scorer.name for scorer in self._reward_scorers])
        events: list[Event] = []
        is_fresh = not (iteration and progress.rollout and progress.rollout["key"] == key)
        if is_fresh:
            rollout = self._roll_out(state, prompts, cursor, key, progress.step, events)
        else:
            rollout = from_stored(Rollout, progress.rollout or {})
        progress.rollout = to_stored(rollout) if iteration + 1 < (settings.objective.iterations or 1) else None

        scalars = length_scalars(rollout.answers)
        finish: _Scalars = dict
        if isinstance(self._objective, Grpo):
            groups, finish = self._with_advantages(self._objective, prompts, rollout, is_fresh)
            scalars |= self._reward_scalars(rollout)
        else:
            groups = [
                Group(prompt.ids, [Reply(ids)]) for prompt, (ids, _) in zip(prompts, rollout.answers, strict=True)
            ]
        serial = progress.step * len(rollout.answers)  # no step has more sequences, on any number of devices
        batch, micro_batches = self._shape.batch(groups, self._objective.extras, serial)
        tokens = data.work.tokens + sum(len(ids) for ids, _ in rollout.answers)  # also of the groups that are left out
        data = data._replace(batch=batch, micro_batches=micro_batches, work=Work(tokens))
        return Sampled(data, lambda of_step: scalars | finish(of_step), events)

    def _roll_out(
        self, state: TrainState, prompts: list[Prompt], cursor: int, key: str, step: int, events: list[Event]
    ) -> Rollout:
        shape, iterations = self._shape, self.settings.objective.iterations or 1
        weights, free_bytes = state.weights | self._frozen, self._built.free_for_sampling
        completions = complete(self._answerer, weights, prompts, shape, (cursor, _TRAINING), free_bytes)
        texts, ids = list(map(self._answerer.text_of, completions)), [completion.ids for completion in completions]
        repeated = [prompt for prompt in prompts for _ in range(shape.generations)]

        def score() -> tuple[dict[str, Scores], dict[str, float], dict[str, list]]:
            context = RewardContext(step, self.total_steps, step / self.batches.steps_per_epoch)
            scores = {scorer.name: scorer(repeated, texts, ids, context) for scorer in self._reward_scorers}
            return scores, context.metrics(), context.columns

        scores, logged, columns = processes.on_primary(score)
        is_last = step + iterations >= self.total_steps
        if self._reward_scorers:
            self._rewards.watch(scores, shape.generations, is_last)
        if step // iterations % _SHOWN_EVERY == 0 or is_last:
            shown = [
                {
                    "prompt": shown_prompt(repeated[at]),
                    "completion": texts[at][:_SHOWN_CHARACTERS],
                    "finish_reason": completions[at].finish_reason,
                    "rewards": {name: values[at] for name, values in scores.items()},
                    "extras": {name: values[at] for name, values in columns.items() if at < len(values)},
                }
                for at in range(min(len(completions), _SHOWN_COMPLETIONS))
            ]
            events.append(make_event("completions", step=step + 1, completions=shown))
        answers = [[completion.ids, completion.finish_reason] for completion in completions]
        return Rollout(key, answers, [completion.log_probs for completion in completions], scores, logged)

    def _with_advantages(
        self, objective: Grpo, prompts: list[Prompt], rollout: Rollout, is_fresh: bool
    ) -> tuple[list[Group], _Scalars]:
        """The groups that have a gradient, and the function that turns the step's sums into its scalars."""
        lengths_gs = np.array([len(ids) for ids, _ in rollout.answers]).reshape(len(prompts), -1)
        advantages_gs = objective.advantages(self._rewards.totals(rollout.scores).reshape(lengths_gs.shape))
        weights_gs, groups = objective.token_weights(lengths_gs), []
        left_out: list[float] = []
        for number, prompt in enumerate(prompts):
            members = range(number * lengths_gs.shape[1], (number + 1) * lengths_gs.shape[1])
            if not (advantages_gs[number].any() or objective.beta):
                left_out += [value for at in members for value in rollout.log_probs[at]]
                continue
            replies = []
            for at in members:
                values = advantages_gs.flat[at], weights_gs.flat[at], math.nan if is_fresh else rollout.log_probs[at]
                replies.append(Reply(rollout.answers[at][0], dict(zip(objective.extras, values, strict=True))))
            groups.append(Group(prompt.ids, replies))

        def finish(of_step: dict[str, Any]) -> dict[str, Any]:
            load = {name: of_step[name] for name in LOAD_SCALARS if name in of_step and groups}
            return objective.means(of_step, lengths_gs=lengths_gs, left_out=left_out) | load

        return groups, finish

    def _reward_scalars(self, rollout: Rollout) -> dict[str, float]:
        has_signal_g = differs(self._rewards.totals(rollout.scores).reshape(-1, self._shape.generations))
        own = self._rewards.scalars(rollout.scores) | {"frac_reward_zero_std": 1 - float(has_signal_g.mean())}
        return rollout.logged | own

    def validate(self, state: TrainState) -> Evaluation:
        assert self._val is not None
        if isinstance(self._objective, Grpo):
            self._validated = super().score(state)
            return self._rewards.evaluation(self._validated) if self._validated else Evaluation(math.nan, 0, None, {})
        weights, prompts = state.weights | self._frozen, self._val.all[: self.settings.evaluation.max_records]
        try:
            batches = sampled_batches(self._answerer, weights, prompts, self._shape)
            return self._validator.evaluate(weights, batches, *self._reference_weights)
        except NotFiniteError:  # the guards decide whether training goes on
            return Evaluation(math.nan, 0, None, {})

    def score(self, state: TrainState) -> Scored | None:
        """Under GRPO the validation, which comes first, has generated and scored the answers."""
        return self._validated if isinstance(self._objective, Grpo) else super().score(state)

    def mfu(self, work: Work, targets: int, seconds: float) -> float | None:
        """Most of a step's time is decoding, which the memory's speed limits."""
        return None

    def _describe_data(self) -> dict[str, str]:
        settings, shape, train = self.settings, self._shape, self._train
        steps = (
            f"{self.total_steps:,} of {counted(prompts_per_step(settings), 'prompt')} x {shape.generations} completions"
        )
        iterations = settings.objective.iterations or 1
        rewards = {"Rewards": ", ".join(scorer.name for scorer in self._reward_scorers)}
        return {
            "Data": f"{self._source_names()}: {counted(len(train), 'prompt')} of up to {train.lengths.max():,} tokens",
            **(rewards if self._reward_scorers else {}),
            "Validation": counted(len(self._val), "prompt") if self._val else "none (set data.val)",
            "Steps": f"{steps} of up to {settings.max_new_tokens:,} tokens"
            + (f", {iterations} on each rollout" if iterations > 1 else "")
            + f"; micro-batches of {shape.batch_size} x {shape.seq_len:,} tokens",
        }
