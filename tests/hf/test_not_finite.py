"""Weights with NaN or infinity are named when read, and are not written or answered with."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import support
from support import flags

import jtrain
from jtrain.errors import TrainingError
from jtrain.hf import gguf as gguf_file
from jtrain.hf.adapter import Adapter, write_adapter
from jtrain.hf.export import rounded
from jtrain.hf.safetensors import is_finite
from jtrain.jobs.source import folder_model
from jtrain.main import main
from jtrain.models.lora import LoraSpec
from jtrain.models.spec import EMBEDDING
from jtrain.sampling.choice import Choice
from jtrain.sampling.sampler import Sampler
from jtrain.sampling.scheduler import NotFiniteError, Request


def model_with(folder, name, value):
    tensors = support.read_tensors(support.write_model(folder))
    tensors[name][:] = value
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_16_bit_value_is_classed_as_numpy_does(dtype):
    values = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = np.isfinite(values.astype(np.float32))
    assert is_finite(values[finite]) and is_finite(values[finite].astype(np.float32))
    assert not any(is_finite(x) or is_finite(x.astype(np.float32)) for x in values[~finite, None])


@pytest.mark.slow
def test_a_base_with_nan_is_named_and_no_command_succeeds(tmp_path, make_config, data, capsys):
    folder = model_with(tmp_path / "model", "model.norm.weight", np.nan)
    config = flags(make_config(model__path=folder, data__val=data))
    for arguments in (["generate", str(folder), "--prompt=x"], ["eval", *config, "--json"], config):
        assert main(arguments) == 1
        assert "model.safetensors: model.norm.weight has values that are not finite" in capsys.readouterr().err


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_overflow_are_an_error(temperature, tmp_path, capsys):
    folder = model_with(tmp_path, "model.norm.weight", 3e38)
    assert main(["generate", str(folder), "--prompt=x", f"--temperature={temperature}"]) == 1
    shown = capsys.readouterr()
    assert not shown.out.strip() and "token 1 of the answer are not finite" in shown.err


def test_nan_at_a_later_token_ends_a_stream(tmp_path):
    model = folder_model(str(support.write_model(tmp_path, tie_word_embeddings=False)), {})
    weights = model.load(layout := model.local_layout())
    weights[EMBEDDING] = weights[EMBEDDING].at[1:].set(np.nan)  # all but the prompt's token and the padding
    with pytest.raises(NotFiniteError, match="token 2 "):
        list(model.sampler(layout).stream(weights, Request([0], 4), Choice()))


@pytest.mark.slow
def test_a_sample_that_is_not_finite_does_not_end_a_run(make_config, data, monkeypatch):
    def not_finite(*_):
        raise NotFiniteError

    monkeypatch.setattr(Sampler, "generate", not_finite)
    assert (
        jtrain.fit(
            config := make_config(data__val=data, tracking__sample_prompts="hi", evaluation__metrics="valid_json")
        ).status
        == "complete"
    )
    assert support.events(config, "sample")[-1]["text"].startswith("[no answer: ")


def test_nothing_that_is_not_finite_is_exported(tmp_path):
    nan = np.full((1, 32), 0x7FFFFFFF, np.uint32).view(np.float32)  # a GPU's, which rounding would carry to zero
    for dtype in (np.float32, ml_dtypes.bfloat16):
        with pytest.raises(TrainingError, match="w has values that are not finite"):
            rounded("w", nan, np.dtype(dtype), stochastic=True)
        with pytest.raises(TrainingError, match="not finite"):
            rounded("model.embed_tokens.weight", nan, np.dtype(dtype), stochastic=True)
    for kind in (gguf_file.Type.F32, gguf_file.Type.F16, gguf_file.Type.Q8_0):
        with pytest.raises(TrainingError, match="not finite"):
            gguf_file._encoded("w", nan, kind)
    with pytest.raises(TrainingError, match=r"float16 cannot hold.*--dtype=float32"):
        rounded("w", np.float32([1, 7e4]), np.dtype(np.float16), stochastic=False)


def test_an_adapter_with_nan_is_not_written_and_is_named_when_read(tmp_path, capsys):
    name, spec = "base_model.model.model.layers.0.self_attn.q_proj.lora_A.weight", LoraSpec(1, 1.0, ("q_proj",))
    with pytest.raises(TrainingError, match="not finite"):
        write_adapter(tmp_path, {name: np.float32([[np.nan]])}, spec, "base", None)
    write_adapter(tmp_path, {name: np.float32([[1]])}, spec, "base", None)
    damaged = {key: np.inf * tensor for key, tensor in support.read_tensors(tmp_path).items()}
    safetensors.numpy.save_file(damaged, tmp_path / "adapter_model.safetensors")
    Adapter(tmp_path).files.read(name)
    assert re.search(r"adapter_model\.safetensors.*not finite", capsys.readouterr().err)
