"""transformers and PEFT as references."""

import copy
import functools

import huggingface_hub
import jax
import numpy as np
import peft
import safetensors.torch
import support
import torch
import transformers

from jtrain.data.packing import Batch
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.jobs.source import folder_model
from jtrain.parallel.layout import Layout

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@functools.cache
def smol_tokenizer():
    return transformers.AutoTokenizer.from_pretrained(SMOL)


def smol_folder():
    return huggingface_hub.snapshot_download(SMOL, allow_patterns=["*.json", "model.safetensors"])


VISION = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 64,
    "patch_size": 2,
}


def write_model(folder, model_type="qwen2", dtype=torch.float32, shard_size="5GB", multimodal=False, **changes):
    """`multimodal` gives Qwen3.5 as it is released."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**copy.deepcopy(support.QWEN2 | {"model_type": model_type} | changes))
    if multimodal:
        parts = {"text_config": config.to_dict(), "vision_config": VISION}
        config = transformers.AutoConfig.for_model(
            model_type.removesuffix("_text"), **parts, tie_word_embeddings=config.tie_word_embeddings
        )
    auto = transformers.AutoModelForImageTextToText if multimodal else transformers.AutoModelForCausalLM
    model = auto.from_config(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_one = "linear_attn.norm" in name or ("norm" in name and "qwen3_5" not in model_type)
            parameter.normal_(-2 if "A_log" in name else float(is_one), 0.5 if "conv1d" in name else 0.1)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    if multimodal:
        tensors = safetensors.torch.load_file(folder / "model.safetensors") | {
            "mtp.fc.weight": torch.rand(4, 8, dtype=dtype)
        }
        safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        (folder / "preprocessor_config.json").write_text('{"patch_size": 2}')
    byte_tokenizer().save(folder)
    return folder


def load(folder):
    if (folder / "adapter_config.json").exists():
        return peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def logits(model, ids):
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def loss(model, records):
    """The mean over all targets of pre-tokenised records."""

    def padded(name, filler):
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(r[name]) for r in records], True, filler)

    # Summed in fp32 over a real vocabulary, PyTorch's cross-entropy comes out 1e-5 too low on some processors.
    scores = model(padded("input_ids", 0)).logits[:, :-1].double()
    return torch.nn.functional.cross_entropy(scores.flatten(0, 1), padded("labels", -100)[:, 1:].flatten())


def train(model, batches, groups, clip=1.0, schedule=lambda step: 1, **adamw):
    optimizer, losses = torch.optim.AdamW(groups, **adamw), []
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
    for batch in batches:
        value = loss(model, batch)
        value.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        losses.append(value.item())
    return losses


def tokenised(conversations):
    """Single-turn conversations for SmolLM2. The newline after the reply is no target."""
    records = []
    for messages in (conversation["messages"] for conversation in conversations):
        ids = smol_tokenizer().apply_chat_template(messages, return_dict=False)[:-1]
        prompt = len(smol_tokenizer().apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False))
        records.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return records


def our_logits(folder, ids):
    return stored_logits(folder_model(str(folder), {}), ids)


def stored_logits(stored, ids):
    batch = Batch(np.array([ids]), np.arange(len(ids))[None], np.array([ids]), np.zeros(1, np.int32))
    run = jax.jit(lambda weights, batch: support.plain_logits(stored.spec.model(weights), batch))
    return np.asarray(run(stored.load(Layout.local()), batch))
