"""A language model with its weights, which come from the seed, from files or from a checkpoint."""

import datetime
import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jtrain import messages
from jtrain.config.schema import Settings
from jtrain.data.packing import Sequences
from jtrain.errors import UserError
from jtrain.hf.adapter import Adapter
from jtrain.hf.export import listed_stop_ids
from jtrain.hf.hub import find_model
from jtrain.hf.load import TABLES, Pretrained, load_weights
from jtrain.jobs.dataset import DataSet
from jtrain.jobs.forward_pass import MicroBatch, frozen_shapes, make_forward, make_sampler
from jtrain.jobs.kernel_choice import KernelChooser
from jtrain.jobs.model_files import ModelFiles, config_dtype, given_token_ids, lora_spec, read_model, settle_lora
from jtrain.jobs.prompt_set import Prompts
from jtrain.kernels.nf4.format import Nf4
from jtrain.kernels.rounding import needs_rounding, round_master
from jtrain.models.lora import untrained_rows
from jtrain.models.remat import NO_GRADIENT
from jtrain.models.spec import ModelSpec, spec_of
from jtrain.objectives.next_token import NextToken
from jtrain.parallel.layout import Layout
from jtrain.parameters import Kind, Weights
from jtrain.run.checkpoints import Checkpoint
from jtrain.run.model_folders import read_manifest
from jtrain.sampling.sampler import Sampler
from jtrain.train.job import compiler_options
from jtrain.train.metrics import Evaluation
from jtrain.train.validation import Validator, validation_batches


@dataclass
class Model:
    """Nothing large is read until `weights` is called."""

    settings: Settings
    files: ModelFiles
    token_ids: tuple[int, ...]
    """The tokens whose rows train even under LoRA. The base's files may lack them."""
    checkpoint: Checkpoint | None = None
    date: datetime.date | None = None
    """Of the run."""
    saw_only_text: bool = False
    """It was trained from scratch, and never on a conversation."""
    was_transformed: bool = False
    """Its run's records went through a function in Python."""
    reward_names: tuple[str, ...] = ()
    """Of its run, with those that were given in Python."""
    began_as: Settings | None = None
    """The settings that name its run's first weights, if its own name later ones."""

    @property
    def spec(self) -> ModelSpec:
        return spec_of(self.files.arch, lora_spec(self.settings.lora, self.files.arch, self.token_ids))

    @property
    def dtype(self) -> np.dtype:
        """In which to export it: that of the base's weights."""
        return self.base.dtype if not self.checkpoint and self.base else config_dtype(self.files.config)

    @property
    def is_untrained(self) -> bool:
        """Whether its settings are the user's own, and no run's."""
        return self.checkpoint is None and self.began_as is None

    @property
    def is_for_chat(self) -> bool:
        """Whether it has a template, unless it is a new model that has never seen a conversation."""
        return self.files.tokenizer.template is not None and not self.saw_only_text

    @functools.cached_property
    def base(self) -> Pretrained | None:
        """The pretrained weights, checked but not yet read. None if the seed or the checkpoint gives all weights."""
        if self.settings.model.init == "random" or (self.checkpoint and not self.spec.lora):
            return None
        return self._open_base(self.token_ids)

    @property
    def exported_base(self) -> Pretrained | None:
        """What a whole model's export takes its untrained tensors from. No checkpoint holds a vision tower."""
        if not self.files.arch.may_be_multimodal:
            return None
        if self.base or self.files.wrapper is None:
            return self.base
        try:
            return self._open_base(range(self.files.arch.vocab_size))  # the checkpoint has the tables
        except UserError as error:
            raise UserError(f"The export takes the vision tower from the run's base model. {error}") from None

    def _open_base(self, own_rows: Collection[int]) -> Pretrained:
        model, files = self.settings.model, self.files
        source = find_model(str(model.path), model.revision) if self.checkpoint else files.source
        assert source is not None
        base = Pretrained(source.fetch_weights(), spec_of(files.arch, None), own_rows, files.tokenizer.new_tokens)
        dense = base.dense_projections()
        if files.stored_double is not None and dense:
            messages.note(f"{source.name} keeps {len(dense)} projections in 16 bits. They are quantised too.")
        if files.adapter:
            self._check_adapter(files.adapter, base)
        if self.checkpoint and base.files.fingerprint() != self.checkpoint.metadata["identity"]["base"]:
            raise UserError(
                f"The weights in {model.path} are not those that this {'adapter' if self.spec.lora else 'run'} was "
                "trained on. Give the right ones with --config.model.path."
            )
        return base

    def _check_adapter(self, adapter: Adapter, base: Pretrained) -> None:
        adapter.check(spec_of(self.files.arch, adapter.spec).trainable)
        trained_on, path = read_manifest(adapter.folder).get("base"), self.settings.model.path
        if trained_on is None:  # made elsewhere, so there is only the name to go by
            if adapter.base and Path(adapter.base).name.lower() != Path(str(path)).name.lower():
                messages.warn(f"{adapter.folder} names {adapter.base} as its base, but the model is {path}.")
        elif trained_on != base.files.fingerprint() and not self.settings.training.allow_changed_inputs:
            raise UserError(
                f"The adapter in {adapter.folder} was trained on other weights than {path}: it names "
                f"{adapter.base}. Set model.path to those, or set training.allow_changed_inputs=true."
            )

    def untrained_token_ids(self, sequences: Sequences | Prompts) -> list[int]:
        """The special tokens in the data that the base has not learnt. Frozen, they would leave it unable to stop."""
        files, used = self.files, sequences.added_tokens
        stops = listed_stop_ids(files.generation_config) or [files.tokenizer.eos_id]
        if files.arch.may_be_multimodal and not self.settings.data.tokenizer:
            stops = files.stop_ids  # Qwen3.5's chat models may name the end of a turn only in their tokenizer
        if not used or (sequences.is_chat and not set(files.tokenizer.end_of_turn_ids()) <= set(stops)):
            return used  # a model that does not stop at the end of a turn was never tuned on this template
        assert self.base is not None
        tables = TABLES[:1] if files.arch.tied else TABLES
        return sorted({token for table in tables for token in untrained_rows(self.base.read(table), used)})

    def train_tokens(self, token_ids: Iterable[int]) -> None:
        self.token_ids = tuple(dict.fromkeys(token_ids))

    def weights(self, wanted: Weights) -> Weights:
        """Arrays with the `wanted` shapes, types and shardings: from the checkpoint, else the files, else the seed."""
        spec = self.spec
        saved = {name: like for name, like in wanted.items() if self.checkpoint and name in spec.trainable}
        stored = {name: like for name, like in wanted.items() if name not in saved and self._is_in_files(name)}
        new = {name: like for name, like in wanted.items() if name not in saved and name not in stored}

        def create(seed: jax.Array) -> Weights:
            return {name: x.astype(new[name].dtype) for name, x in spec.initial(new, jax.random.key(seed)).items()}

        weights = self._restore(saved) if saved else {}
        weights |= load_weights(lambda name, layer: self._read(name, layer, stored[name]), stored, spec.parameters)
        if new:
            shardings = {name: like.sharding for name, like in new.items()}
            weights |= jax.jit(create, out_shardings=shardings)(np.uint32(self.settings.training.seed))
        return weights

    def rounded(self, name: str, like: jax.ShapeDtypeStruct) -> jax.Array:
        """A weight in 16 bits, as a step rounds its master copy."""
        master = jax.ShapeDtypeStruct(like.shape, np.float32, sharding=like.sharding)
        return _rounded(self.weights({name: master})[name], like.dtype)

    def _is_in_files(self, name: str) -> bool:
        is_lora = self.spec.parameters[name].kind in (Kind.LORA_A, Kind.LORA_B)
        return (self.files.adapter if is_lora else self.base) is not None

    def _read(self, name: str, layer: int, like: Any) -> Any:
        base, adapter, parameter = self.base, self.files.adapter, self.spec.parameters[name]
        file_name = parameter.file_names[layer]
        assert base is not None
        if parameter.adapts is None:
            return base.read_nf4(file_name, like.is_double) if isinstance(like, Nf4) else base.read(file_name)
        if adapter and parameter.kind != Kind.TOKEN_ROWS:
            return adapter.files.read(file_name)
        rows = base.read(self.spec.base[parameter.adapts].file_names[0])[list(self.token_ids)].astype(np.float32)
        if adapter and file_name in adapter.files.entries:
            rows[: len(adapter.spec.token_ids)] = adapter.files.read(file_name)
        return rows

    def _restore(self, wanted: Weights) -> Weights:
        """A matrix that is wanted in 16 bits is rounded as the run rounded it. Only one at a time is held in fp32."""
        checkpoint, weights = self.checkpoint, {}
        assert checkpoint is not None
        for name, like in wanted.items():
            master = jax.ShapeDtypeStruct(like.shape, np.float32, sharding=like.sharding)
            if needs_rounding(self.spec.parameters[name], master, like.dtype) and not checkpoint.rounds_to_nearest:
                weights[name] = _rounded(checkpoint.restore({"weights": {name: master}})["weights"][name], like.dtype)
        rest = {name: like for name, like in wanted.items() if name not in weights}
        return weights | checkpoint.restore({"weights": rest})["weights"]

    def local_layout(self) -> Layout:
        return Layout.local().sharded(self.settings.sharding, self.spec.parameters)

    def load(self, layout: Layout) -> Weights:
        """All weights, for inference: in no more bits than the arithmetic uses."""
        stored_dtype = self.base.dtype if self.base else np.dtype(np.float32)
        shapes, _ = frozen_shapes(self.settings, self.spec.base, layout, stored_dtype, KernelChooser())
        return self.weights(shapes | layout.placed(self.spec.adapters))

    def data(self) -> DataSet:
        """That of its config, to validate on."""
        if self.was_transformed:
            messages.warn("This run's records went through a transform in Python, which is not applied here.")
        return DataSet(self.settings, self.files, date=self.date)

    def evaluate(self, sequences: Sequences, batch_size: int, loaded: Weights | None = None) -> Evaluation:
        """The cross-entropy and the token accuracy. `loaded` saves loading the weights again."""
        settings, layout = self.settings, self.local_layout()
        weights, batches = loaded or self.load(layout), validation_batches(sequences, layout, batch_size)
        shape = MicroBatch(batches.sequences_per_step, sequences.seq_len, sequences.shares_prompts)
        chooser = KernelChooser(batches, [sequences])
        forward = make_forward(settings, self.spec, layout, shape, NO_GRADIENT, chooser)[0]
        validator = Validator(self.spec, layout, forward, NextToken(), compiler_options(settings, layout))
        return validator.evaluate(weights, (data.batch for data in batches.one_epoch()))

    def sampler(self, layout: Layout) -> Sampler:
        return make_sampler(self.settings, self.spec, layout, self.files.tokenizer.size)


@functools.partial(jax.jit, static_argnums=1)
def _rounded(master: jax.Array, dtype: np.dtype) -> jax.Array:
    return round_master(master, dtype).astype(dtype)


def untrained_model(settings: Settings) -> Model:
    """The model that a config starts from."""
    files = read_model(settings)
    settings = settle_lora(settings, files)
    return Model(settings, files, given_token_ids(settings, files))
