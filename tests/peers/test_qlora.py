from pathlib import Path

import bitsandbytes.functional as bnb
import numpy as np
import peer
import peft
import pytest
import support
import torch
import transformers
from support import chat, logged, read_jsonl, write_jsonl

import jtrain
from jtrain.kernels.nf4.format import dequantise, quantise
from jtrain.main import main


def through_bitsandbytes(weight, double):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(weight.float(), quant_type="nf4", compress_statistics=double))


def dequantised(model, double):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("_proj.weight"):
                parameter.copy_(through_bitsandbytes(parameter, double))
    return model


def test_nf4_equals_bitsandbytes_on_real_weights():
    tensors = support.read_tensors(peer.smol_folder())
    matrices = [tensors[name] for name in tensors if name.endswith("_proj.weight") and ".layers.1" in name]
    assert len(matrices) == 77
    for matrix in matrices:
        weight = matrix.astype(np.float32)
        single, double = (through_bitsandbytes(torch.tensor(weight), flag).numpy() for flag in (False, True))
        np.testing.assert_array_equal(dequantise(quantise(matrix, False)), single)
        assert np.linalg.norm(dequantise(quantise(matrix, True)) - weight) < 1.001 * np.linalg.norm(double - weight)


@pytest.mark.parametrize("double", [False, True])
def test_a_checkpoint_that_bitsandbytes_quantised(double, make_config, base, data, tmp_path):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}
    quantisation = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    quantised = transformers.AutoModelForCausalLM.from_pretrained(
        base, quantization_config=quantisation, device_map="cpu"
    )
    quantised.save_pretrained(tmp_path / "nf4")
    support.byte_tokenizer().save(tmp_path / "nf4")
    result = jtrain.fit(make_config(model__path=tmp_path / "nf4", data__val=data, lora__rank=4))
    assert main(["export", str(result.output_dir), str(tmp_path / "merged"), "--merge", "--val-rows=0"]) == 0
    before, after = dequantised(peer.load(base), double), peer.load(tmp_path / "merged")
    theirs = [peer.loss(model, read_jsonl(data)).item() for model in (before, after)]
    assert theirs == pytest.approx([result.initial_val_loss, result.val_loss], abs=1e-5)


def test_qlora_on_smollm2_tracks_peft(make_config, tmp_path):
    """On GSM8K where it is at hand, else on the built-in sample."""
    gsm8k = support.ROOT.parent / "shared/data/gsm8k-train.jsonl"
    conversations = (
        [chat(row["question"], row["answer"]) for row in read_jsonl(gsm8k)[:12]]
        if gsm8k.exists()
        else read_jsonl(support.ROOT / "jtrain/data/sample/train.jsonl")[:12]
    )
    records, smol = peer.tokenised(conversations), Path(peer.smol_folder())
    torch.manual_seed(0)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(dequantised(peer.load(smol), True), lora)
    model.save_pretrained(tmp_path / "start")
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    losses = peer.train(model, [[record] for record in records[:10]], trainable, lr=5e-4, weight_decay=0)

    config = make_config(model__path=peer.SMOL, data__batch_size=1, data__seq_len=512, training__shuffle=False)
    config.data.train = write_jsonl(tmp_path / "train.jsonl", conversations[:10])
    config.data.val = write_jsonl(tmp_path / "val.jsonl", conversations[10:])
    config.lora.update(adapter=tmp_path / "start", quantize_base=True, double_quantize=True)
    config.optimizer.lr = 5e-4
    result = jtrain.fit(config)
    print("largest difference in loss:", np.abs(np.subtract(logged(config), losses)).max())
    assert logged(config) == pytest.approx(losses, abs=1e-3)

    assert main(["export", str(result.output_dir), str(tmp_path / "merged"), "--merge", "--dtype=float32"]) == 0
    adapted = peft.PeftModel.from_pretrained(dequantised(peer.load(smol), True), result.output_dir / "final")
    # On a CPU, bitsandbytes does not always take the nearest level for an 8-bit scale, so its base differs a little.
    for model, tolerance in ((adapted, 1e-3), (peer.load(tmp_path / "merged"), 1e-5)):
        assert peer.loss(model, records[10:]).item() == pytest.approx(result.val_loss, abs=tolerance)


@pytest.mark.parametrize("tied", [True, False])
def test_peft_loads_rslora_with_trained_and_added_rows(tied, make_config, tmp_path):
    model = support.write_model(tmp_path / "model", vocab_size=259, tie_word_embeddings=tied)
    train = write_jsonl(tmp_path / "chat.jsonl", [chat("hi", "<yes>")])
    changes = {"lora__rank": 4, "lora__use_rslora": True, "lora__target_modules": "mlp", "data__add_tokens": "<yes>"}
    config = make_config(model__path=model, data__train=train, data__val=train, training__max_steps=5, **changes)
    result = jtrain.fit(config)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/final")
    ids = tokenizer.apply_chat_template(chat("hi", "<yes>")["messages"], return_dict=False)[:-1]
    record = {"input_ids": ids, "labels": [-100] * (len(ids) - 2) + [259, 258]}
    assert peer.loss(peer.load(tmp_path / "run/final"), [record]).item() == pytest.approx(result.val_loss, abs=1e-5)
