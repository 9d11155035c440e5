"""LoRA and QLoRA runs, and their export."""

import json
import shutil

import numpy as np
import numpy_model
import pytest
import safetensors.numpy
import support
from support import assert_same_tensors, chat, events, final_tensors, logged, read_jsonl, read_tensors, write_jsonl

import jtrain
from jtrain.main import main
from jtrain.models.lora import untrained_rows

LORA = {"lora__rank": 4, "optimizer__lr": 1e-2}
QLORA = LORA | {"lora__quantize_base": True, "lora__double_quantize": True}
IM_START, IM_END = 257, 258


@pytest.fixture(scope="module")
def qlora(base, data, tmp_path_factory):
    config = support.make_config(base, data, tmp_path_factory.mktemp("qlora"), data__val=data, **QLORA)
    return config, jtrain.fit(config)


def export(run, folder, *arguments):
    assert main(["export", str(run), str(folder), *arguments]) == 0
    return folder


def test_a_qlora_merge_gives_the_validation_loss(qlora, base, data, tmp_path, capsys):
    result, records = qlora[1], read_jsonl(data)
    assert result.val_loss < result.initial_val_loss - 0.1
    assert 1e-3 < abs(result.initial_val_loss - numpy_model.mean_loss(base, records)) < 0.1
    merged = export(result.output_dir, tmp_path / "merged", "--merge")
    assert numpy_model.mean_loss(merged, records) == pytest.approx(result.val_loss, abs=1e-5)
    assert f"{result.val_loss:.4f} before the merge, {result.val_loss:.4f} after" in capsys.readouterr().out
    card = (merged / "README.md").read_text()
    assert "QLoRA" in card and f"{result.val_loss:.4f}" in card and str(base.parent) not in card
    assert {"generation_config.json", "tokenizer.json", "chat_template.jinja"} < {p.name for p in merged.iterdir()}


def test_a_merge_into_the_original_weights(qlora, base, tmp_path):
    arguments = "--merge", "--original-base", "--best", "--dtype=float16", "--val-rows=0"
    merged, adapter = (
        read_tensors(export(qlora[1].output_dir, tmp_path / "merged", *arguments)),
        final_tensors(qlora[0]),
    )
    name = "model.layers.1.mlp.up_proj"
    a, b = (adapter[f"base_model.model.{name}.lora_{side}.weight"] for side in "AB")
    assert merged[f"{name}.weight"].dtype == np.float16
    np.testing.assert_allclose(merged[f"{name}.weight"], read_tensors(base)[f"{name}.weight"] + 2 * b @ a, atol=3e-4)


def test_a_checkpoint_holds_only_what_trains(qlora):
    saved = (qlora[1].output_dir / "checkpoints/3/arrays").rglob("*")
    adapter_bytes = sum(tensor.nbytes for tensor in final_tensors(qlora[0]).values())
    assert sum(path.stat().st_size for path in saved if path.is_file()) < 3 * adapter_bytes + 80_000


def test_an_adapter_exports_without_its_base_and_a_merge_checks_the_base(qlora, tmp_path, capsys):
    run, other = qlora[1].output_dir, f"--config.model.path={support.write_model(tmp_path / 'other', seed=1)}"
    assert_same_tensors(read_tensors(export(run, tmp_path / "a", "--config.model.path=gone")), final_tensors(qlora[0]))
    for arguments, cause in (((tmp_path / "b", "--merge", other), "not those"), ((tmp_path / "a",), "not empty")):
        assert main(["export", str(run), *map(str, arguments)]) == 2
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "b").exists()


@pytest.mark.slow
def test_qlora_with_the_pallas_kernels(qlora, make_config):
    jtrain.fit(config := make_config(kernels__nf4="pallas", **QLORA))
    assert events(config, "config")[0]["kernels"]["nf4"] == "pallas"
    assert logged(config) == pytest.approx(logged(qlora[0]), abs=1e-4)


@pytest.mark.slow
def test_training_goes_on_from_an_adapter(qlora, make_config, data):
    adapter = qlora[1].output_dir / "final"
    result = jtrain.fit(make_config(data__val=data, **QLORA | {"lora__rank": 0, "lora__adapter": adapter}))
    assert result.val_loss < result.initial_val_loss == pytest.approx(qlora[1].val_loss, abs=1e-6)


def test_what_lora_cannot_do_is_refused(qlora, make_config, tmp_path):
    adapter = {"lora__adapter": qlora[1].output_dir / "final"}
    dora = shutil.copytree(adapter["lora__adapter"], tmp_path / "dora") / "adapter_config.json"
    dora.write_text(json.dumps(json.loads(dora.read_text()) | {"use_dora": True}))
    narrow = support.write_model(tmp_path / "narrow", intermediate_size=96)
    for changes, cause in [
        ({"lora__quantize_base": True}, r"Set lora\.rank"),
        ({"model__path": narrow, **QLORA}, "intermediate_size to be a multiple of 64"),
        ({"model__path": narrow, **adapter}, "does not fit this model"),
        ({"model__path": support.write_model(tmp_path / "twin", seed=1), **adapter}, "trained on other weights"),
        ({"lora__rank": 8, **adapter}, r"lora\.rank is 8"),
        ({"lora__adapter": dora.parent}, "use_dora"),
    ]:
        with pytest.raises(jtrain.UserError, match=cause):
            jtrain.fit(make_config(**changes))
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_lora_plus_multiplies_the_update_of_b_alone(make_config):
    one_step = LORA | {"training__max_steps": 1, "optimizer__weight_decay": 1, "lora__target_modules": "qv"}
    plain, plus = make_config("plain", **one_step), make_config("plus", lora__lora_plus_ratio=16, **one_step)
    jtrain.fit(plain)
    jtrain.fit(plus)
    expected = {name: x * (16 if "lora_B" in name else 1) for name, x in final_tensors(plain).items()}
    assert len(expected) == 8 and all(x.any() for x in expected.values())
    assert_same_tensors(final_tensors(plus), expected, atol=1e-7)


@pytest.mark.slow
def test_dropout_follows_the_row_across_devices_and_resumes(qlora, make_config, use_devices, data):
    dropout = QLORA | {"lora__dropout": 0.5, "training__epochs": 2, "data__val": data}
    unbroken, resumed = make_config("unbroken", **dropout), make_config("resumed", **dropout)
    result = jtrain.fit(unbroken)
    assert result.initial_val_loss == qlora[1].initial_val_loss
    assert logged(unbroken)[1] != pytest.approx(logged(qlora[0])[1], abs=1e-4)
    support.train_until(resumed, 4)
    jtrain.fit(resumed)
    assert_same_tensors(final_tensors(resumed), final_tensors(unbroken))
    use_devices(2)
    jtrain.fit(
        dealt := make_config(data__batch_size=2, training__gradient_accumulation=2, **dropout | {"data__val": None})
    )
    assert logged(dealt) == pytest.approx(logged(unbroken), abs=1e-5)


def test_untrained_rows_are_short_twinned_or_at_the_mean():
    table = np.random.default_rng(0).standard_normal((9000, 32), np.float32) + 1
    table[1] *= 0.01
    table[2] = table[8500] * 1.01
    table[3] = table.mean(0)
    assert untrained_rows(table, [0, 1, 2, 3, 4, 8999]) == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stops_at", "zeroed", "expected"),
    [(256, [], [IM_START, IM_END]), (IM_END, [IM_END], [IM_END]), (IM_END, [], None)],
)
def test_the_templates_rows_train_when_the_base_needs_it(stops_at, zeroed, expected, make_config, tmp_path, capsys):
    model = support.write_model(tmp_path / "model", eos_token_id=stops_at, tie_word_embeddings=False)
    tensors = read_tensors(model)
    tensors["lm_head.weight"][zeroed] = 0
    safetensors.numpy.save_file(tensors, model / "model.safetensors")
    train = write_jsonl(tmp_path / "chat.jsonl", [chat("hi", "yes")])
    jtrain.fit(make_config(model__path=model, data__train=train, training__max_steps=60 if zeroed else 1, **LORA))
    written = json.loads((tmp_path / "run/final/adapter_config.json").read_text()).get("trainable_token_indices")
    assert written == (expected and {"embed_tokens": expected, "lm_head": expected})
    if zeroed:
        capsys.readouterr()
        assert main(["generate", str(tmp_path / "run/final"), "--prompt=hi"]) == 0
        assert capsys.readouterr().out == "yes\n"


@pytest.mark.slow
@pytest.mark.parametrize("rank", [4, 0])
def test_added_tokens_grow_the_table_and_train(rank, make_config, tmp_path):
    model = support.write_model(tmp_path / "model", vocab_size=259)
    records = [{"input_ids": [1, 259, 2, 260, 259, 3]}]
    train = write_jsonl(tmp_path / "train.jsonl", records)
    changes = {"optimizer__name": "sgd", "optimizer__lr": 1, "training__grad_clip": 0, "lora__rank": rank}
    config = make_config(model__path=model, data__train=train, data__val=train, data__add_tokens="[A],[B]", **changes)
    result = jtrain.fit(config)
    merged = export(result.output_dir, tmp_path / "merged", "--merge", *["--val-rows=0"] * bool(rank))
    assert numpy_model.mean_loss(merged, records) == pytest.approx(result.val_loss, abs=1e-5)

    # The new rows start at the mean of their pieces, and move by their gradient.
    name, before = "model.embed_tokens.weight", read_tensors(model)
    pieces = [support.byte_tokenizer().encode(text) for text in ("[A]", "[B]")]
    before[name] = np.concatenate([before[name], before[name][np.array(pieces)].mean(1)]).astype(np.float64)
    gradient = np.pad((before[name] - read_tensors(merged)[name])[259:], ((259, 0), (0, 0)))
    up, down = (
        numpy_model.mean_loss(merged, records, before | {name: before[name] + h * gradient}) for h in (1e-5, -1e-5)
    )
    assert (up - down) / 2e-5 == pytest.approx(np.sum(gradient**2), rel=1e-3)
    assert gradient[259:].all()
