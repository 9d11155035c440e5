"""Checks the `final/` of the main job, on the CPU."""

import importlib.util
import json
from pathlib import Path
from typing import Any

import numpy as np

from gpu_parts.part import Results, require
from jtrain.hf.safetensors import TensorFiles
from jtrain.kernels.nf4.format import dequantise, quantise
from jtrain.run.model_folders import read_manifest

_LOSS_TOLERANCE = 0.05  # a GPU's 16-bit arithmetic against fp32


def check_final(final: Path, base: Path, val: Path, step: int, val_loss: float) -> Results:
    """It must hold trained weights, which give in transformers the validation loss that the run logged."""
    written_at = read_manifest(final).get("step")
    require(written_at == step, f"final/ is of step {written_at}, and not {step}.")
    is_adapter = (final / "adapter_config.json").exists()
    yield "final/: finite and trained tensors", _check_adapter(final) if is_adapter else _check_model(final, base)

    needed = ["torch", "transformers", "peft"] if is_adapter else ["torch", "transformers"]
    if missing := [name for name in needed if not importlib.util.find_spec(name)]:
        yield "final/: validation loss in transformers", f"not checked: needs {', '.join(missing)}"
        return
    loss = _loss_in_transformers(_load_qlora(final, base) if is_adapter else _load(final), final, val)
    yield "final/: validation loss in transformers", loss
    require(abs(loss - val_loss) < _LOSS_TOLERANCE, f"transformers gives final/ a loss of {loss}, not {val_loss}.")


def _check_model(final: Path, base: Path) -> int:
    trained, untrained = TensorFiles(final), TensorFiles(base)
    require(trained.entries.keys() == untrained.entries.keys(), "final/ does not have the tensors of its base.")
    for name in trained.entries:
        tensor = trained.read(name).astype(np.float32)
        require(np.isfinite(tensor).all(), f"{name} in final/ is not finite.")
        if tensor.ndim == 2:  # a norm's change may be too small for bf16
            require(not np.array_equal(tensor, untrained.read(name)), f"{name} in final/ has not trained.")
    return len(trained.entries)


def _check_adapter(final: Path) -> int:
    adapter = TensorFiles(final, "adapter_model")
    for name in adapter.entries:
        tensor = adapter.read(name)
        require(np.isfinite(tensor).all(), f"{name} in final/ is not finite.")
        require(tensor.any(), f"{name} in final/ has not trained.")  # each B starts at zero
    return len(adapter.entries)


def _load(folder: Path) -> Any:
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def _load_qlora(adapter: Path, base: Path) -> Any:
    """On the base as it was trained against: rounded to double quantised NF4."""
    import peft
    import torch

    model = _load(base)
    for name, parameter in model.named_parameters():
        if name.endswith("_proj.weight"):
            parameter.data = torch.tensor(np.asarray(dequantise(quantise(parameter.detach().numpy(), True))))
    return peft.PeftModel.from_pretrained(model, adapter)


def _loss_in_transformers(model: Any, final: Path, val: Path) -> float:
    """Over each reply and the token that ends it, with the tokenizer and chat template of `final`."""
    import torch
    import transformers

    tokenizer, losses = transformers.AutoTokenizer.from_pretrained(final), []
    for line in val.read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=True)["input_ids"]
        ids = tokenizer.apply_chat_template(messages, return_dict=True)["input_ids"]
        ids = torch.tensor(ids[: ids.index(tokenizer.convert_tokens_to_ids("<|im_end|>"), len(prompt)) + 1])
        with torch.no_grad():
            logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="none"))
    return torch.cat(losses).mean().item()
