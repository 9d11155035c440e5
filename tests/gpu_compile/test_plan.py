import dataclasses
import json
from unittest import mock

import absent
import pytest
import support

import jtrain
from jtrain.commands.plan import make_plan
from jtrain.config.keys import to_settings
from jtrain.errors import UserError
from jtrain.jobs.language_step import StepBuilder, fastest_that_fits
from jtrain.jobs.memory_checks import require_fit, require_host_memory, saves_in_background
from jtrain.main import main

GIB = 2**30
FULL = "--config.memory.remat=full"


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(config, model, *arguments):
        (tmp_path / "config.json").write_text(json.dumps(model | {"torch_dtype": "bfloat16"}))
        source = [f"--config={support.ROOT}/configs/{config}.py", f"--config.model.path={tmp_path}"]
        assert main(["plan", *source, *arguments]) == 0
        shown = capsys.readouterr().out
        return json.loads(shown) if "--json" in arguments else shown

    return plan


@pytest.mark.parametrize(
    ("config", "model", "arguments", "most_gib", "backend"),
    [
        ("qwen05b", support.QWEN_05B, "--gpu=l4 --config.data.batch_size=8", 8.5, "pallas"),
        (
            "qwen05b",
            support.QWEN_05B,
            "--gpu=l4 --config.data.batch_size=8 --config.training.gradient_accumulation=4",
            8.75,
            "pallas",
        ),
        ("qwen7b_qlora", support.QWEN_7B, "--gpu=l4", 7.0, "pallas"),
        ("qwen7b_qlora", support.QWEN_7B, "--gpu=t4", 12.0, "xla"),
        ("qwen7b_qlora", support.QWEN_7B, "--gpu=l4 --config.memory.offload=all", 6.0, "pallas"),
        ("qwen7b_qlora", support.LLAMA_8B, "--gpu=l4 --config.lora.rank=8 --config.data.batch_size=2", 7.0, "pallas"),
        (
            "qwen7b_qlora",
            support.LLAMA_8B,
            "--gpu=l4 --config.lora.rank=32 --config.data.seq_len=98304 --config.memory.offload=all "
            "--config.training.gradient_accumulation=1",
            21.0,
            "pallas",
        ),
        ("qwen7b_zero3", support.QWEN_7B, "--gpu=h100 --devices=8", 24.0, "mosaic"),
    ],
    ids=[
        "0.5B",
        "0.5B accumulating",
        "7B QLoRA",
        "7B QLoRA on a T4",
        "7B offloaded",
        "Llama",
        "Llama on a long row",
        "7B on 8 GPUs",
    ],
)
def test_memory_budgets(config, model, arguments, most_gib, backend, plan):
    result = plan(config, model, FULL, "--json", *arguments.split())
    assert (
        result["fits"] and result["weights_bytes"] + result["optimizer_bytes"] < result["peak_bytes"] <= most_gib * GIB
    )
    assert result["kernels"]["attention"] == backend and ("xla" in result["kernels"].values()) == (backend == "xla")
    assert (result["offload"], result["offloaded_bytes"] > 0) == (
        ("all", True) if "offload" in arguments else ("none", False)
    )
    assert bool(result["collectives"]) == ("--devices" in arguments)


@pytest.mark.parametrize("gpu", ["a100-80gb", "rtx4090", "h200", "b200", "rtx3090", "rtx5090", "l40s"])
def test_the_other_gpus(gpu, plan):
    shown = plan("qwen05b_qlora", support.QWEN2, f"--gpu={gpu}")
    assert (
        f"{'mosaic' if gpu == 'h200' else 'pallas'} attention, pallas cross_entropy, pallas norm, pallas nf4" in shown
        and "remat none" in shown
        and "yes" in shown
    )
    assert "Offload" in shown and "tokens/s (estimated)" in shown and "dot_general" in shown


def test_the_advice_keeps_the_run_the_same_if_it_can_and_really_fits(plan):
    job = (
        "qwen05b",
        support.QWEN_05B,
        "--json",
        "--gpu=t4",
        "--config.data.batch_size=128",
        "--config.memory.offload=none",
    )
    refused = plan(*job)
    assert (refused["fits"], refused["remat"]) == (False, "full")
    flags = refused["advice"].partition(" with ")[2].split()
    assert flags == ["--config.data.batch_size=32", "--config.training.gradient_accumulation=4"]
    assert plan(*job, FULL, *flags)["fits"]


@pytest.mark.parametrize(
    ("devices", "advice"), [(1, r"lora\.rank=16$"), (8, r"with --config\.sharding\.zero_stage=2$")]
)
def test_training_refuses_a_step_that_cannot_fit(devices, advice):
    layout = dataclasses.replace(absent.gpus("l4", devices), device_bytes=12 * GIB)
    with pytest.raises(UserError, match=advice):
        require_fit(
            fastest_that_fits(
                absent.step_builder(layout, support.QWEN_15B, data__batch_size=devices, memory__offload="none")
            )
        )


def test_a_step_that_does_not_fit_unrolled_keeps_its_loop():
    layout = dataclasses.replace(absent.gpus("a100"), device_bytes=GIB)
    long_run = absent.step_builder(layout, support.QWEN2, 10**9, memory__remat="none", memory__offload="none")
    with mock.patch.object(StepBuilder, "fits", property(lambda built: not built.policy.remat.unroll)):
        built = fastest_that_fits(long_run)
    assert long_run.policy.remat.unroll and (built.policy.remat.policy, built.policy.remat.unroll) == ("none", False)


def test_auto_offloads_when_nothing_else_fits_unless_the_host_is_too_small(monkeypatch):
    layout = dataclasses.replace(absent.gpus("l4"), device_bytes=GIB)
    deep = support.QWEN2 | {"num_hidden_layers": 256}  # 2 GiB of layers' inputs
    built = fastest_that_fits(absent.step_builder(layout, deep, data__batch_size=64, memory__remat="auto"))
    assert built.fits and built.settings.memory.offload == "activations"
    require_host_memory(built)
    monkeypatch.setattr("jtrain.jobs.memory_checks.host_memory", lambda: GIB)
    with pytest.raises(UserError, match=r"offloading 2\.00 GiB"):
        require_host_memory(built)


@pytest.mark.parametrize(
    ("host_gib", "offload", "in_background"), [(12, "none", False), (128, "none", True), (128, "all", False)]
)
def test_only_a_large_host_holds_a_whole_checkpoint(host_gib, offload, in_background, monkeypatch):
    monkeypatch.setattr("jtrain.jobs.memory_checks.host_memory", lambda: host_gib * GIB)
    step = absent.step_builder(absent.gpus("t4"), memory__offload=offload).step
    assert saves_in_background(step.state, step.layout, {"host_peak_bytes": 7 * GIB}) == in_background


def test_the_small_qwen_fits_colabs_host_and_offloading_adds_to_it(plan):
    plain, offloaded = (
        plan("qwen05b", support.QWEN_05B, "--gpu=t4", "--json", f"--config.memory.offload={name}")
        for name in ("auto", "optimizer")
    )
    assert plain["fits"] and plain["host_peak_bytes"] <= 8 * GIB
    assert plain["host_bytes"]["saving"] == 2 * 4 * 151_936 * 896  # twice the table
    assert offloaded["host_peak_bytes"] - plain["host_peak_bytes"] == 4 * GIB > offloaded["offloaded_bytes"] > 3.5 * GIB
    assert plain["expected"]["tokens_per_second"] < plain["best_case"]["tokens_per_second"]
    assert plain["exposed_collective_share"] == 0


@pytest.mark.parametrize(
    ("notebook", "name", "method"),
    [("qlora", "config", None), ("dpo_grpo", "second", "dpo"), ("dpo_grpo", "second", "grpo")],
)
def test_the_notebooks_fit_a_t4(notebook, name, method, tmp_path):
    cells, names = json.loads((support.ROOT / f"notebooks/{notebook}.ipynb").read_text())["cells"], {"runs": tmp_path}
    for tag in ("parameters", "config"):
        exec("".join(next(cell["source"] for cell in cells if tag in cell["metadata"].get("tags", ()))), names)
        names["METHOD"] = method
    config = names[name]
    assert config.model.path == "Qwen/Qwen2.5-1.5B-Instruct"
    (tmp_path / "config.json").write_text(json.dumps(support.QWEN_15B | {"torch_dtype": "bfloat16"}))
    config.model.path = str(tmp_path)
    result = make_plan(to_settings(config), "t4", 1, 1)
    assert (result["fits"], result["offload"], result["precision"]) == (True, "none", "float16")


def test_plan_in_python_returns_what_the_command_prints(plan, tmp_path):
    printed = plan("qwen05b", support.QWEN2, "--json", "--gpu=l4", "--devices=2")
    config = jtrain.load_config("qwen05b")
    config.model.path = str(tmp_path)
    assert jtrain.plan(config, gpu="l4", devices=2) == printed
    with pytest.raises(UserError, match=r"^3 GPUs cannot be spread"):
        jtrain.plan(config, devices=3, hosts=2)


def test_dpo_under_qlora_needs_hardly_more_than_sft(plan):
    shared = "qwen7b_qlora", support.QWEN_7B, "--gpu=l4", "--json", FULL, "--config.data.seq_len=4096"
    dpo, sft = plan(*shared, "--config.objective.name=dpo"), plan(*shared)
    assert (
        dpo["peak_bytes"] <= min(8.0 * GIB, 1.03 * sft["peak_bytes"]) and dpo["weights_bytes"] == sft["weights_bytes"]
    )


def test_the_cache_and_the_activations_of_grpo_take_turns(plan):
    keys = "lora.rank=32", "objective.name=grpo", "objective.prompts_per_step=1", "objective.beta=0.04"
    keys += "data.seq_len=20480", "generation.max_new_tokens=19456"
    planned = plan("qwen7b_qlora", support.LLAMA_8B, "--gpu=l4", "--json", *(f"--config.{key}" for key in keys))
    sampling, held = planned["sampling"], planned["weights_bytes"] + planned["optimizer_bytes"]
    assert (
        planned["fits"] and planned["peak_bytes"] == max(sampling["peak_bytes"], planned["step_peak_bytes"]) <= 21 * GIB
    )
    assert sampling["batch_size"] > 1 and sampling["peak_bytes"] > held + sampling["batch_size"] * 2.5 * GIB


def test_a_cache_that_does_not_fit_is_reported(plan):
    keys = "objective.name=grpo", "generation.batch_size=4096", "objective.prompts_per_step=512"
    shown = plan("qwen05b_qlora", support.QWEN_05B, "--gpu=t4", *(f"--config.{key}" for key in keys))
    assert "while sampling" in shown and "The step fits, but sampling does not" in shown


def test_a_teacher_needs_only_its_config_and_is_sharded_too(plan, tmp_path):
    (teacher := tmp_path / "teacher").mkdir()
    (teacher / "config.json").write_text(json.dumps(support.QWEN_7B | {"torch_dtype": "bfloat16"}))
    shared = (
        "qwen05b_qlora",
        support.QWEN_05B,
        "--json",
        "--config.objective.name=distill",
        f"--config.objective.teacher={teacher}",
    )
    quantised = plan(*shared, "--gpu=t4", "--config.objective.quantize_teacher=true")
    sharded = plan(*shared, "--devices=8", "--config.sharding.zero_stage=3", "--config.objective.on_policy=true")
    assert "It fits, in" in (advice := plan(*shared, "--gpu=t4")["advice"]) and "quantize_teacher=true" in advice
    assert quantised["fits"] and 5 * GIB < quantised["weights_bytes"] < 6 * GIB
    assert sharded["fits"] and 14 / 8 * GIB < sharded["weights_bytes"] < 15.5 / 8 * GIB
