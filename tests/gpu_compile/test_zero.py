"""Each stage's collectives and memory, in executables for H100s."""

import dataclasses
import functools

import absent
import pytest
import support

from jtrain.jobs.language_step import fastest_that_fits
from jtrain.memory.cost import exposed_collective_share
from jtrain.memory.hlo import collectives

GIB = 2**30
STEP, MICRO_BATCH, LAYER = range(3)
WRITE_BACK = ("all-gather", STEP), ("all-gather", 1)  # the table, and a loop over the layers after the update
PARAMETERS = 1_543_714_304
LARGEST_MATRIX = 8960 * 1536


@functools.cache
def eight_gpus(stage):
    changes = {"data__batch_size": 8, "training__gradient_accumulation": 2, "sharding__zero_stage": stage}
    return fastest_that_fits(absent.step_builder(absent.gpus("h100", 8), support.QWEN_15B, **changes))


def heavy(built):
    """Counts, norms and biases are summed too, once a step."""
    return [found for found in collectives(built.compiled) if found.largest_array > 350_000]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (0, {("all-reduce", STEP)}),
        (1, {("reduce-scatter", STEP), *WRITE_BACK}),
        (2, {("reduce-scatter", LAYER), ("reduce-scatter", MICRO_BATCH), *WRITE_BACK}),
        (3, {(kind, depth) for kind in ("reduce-scatter", "all-gather") for depth in (LAYER, MICRO_BATCH)}),
    ],
)
def test_collectives(stage, expected):
    found = heavy(eight_gpus(stage))
    assert {(each.kind, each.loop_depth) for each in found} == expected
    assert all(each.largest_array <= 4 * LARGEST_MATRIX for each in found if each.loop_depth == LAYER)
    sums = [each for each in collectives(eight_gpus(stage).compiled) if "reduce" in each.kind]
    assert stage >= 2 or all(each.loop_depth == STEP for each in sums)


@pytest.mark.parametrize(("stage", "bytes_a_parameter"), [(1, 8), (2, 4), (3, 4)])
def test_each_stage_saves_most_of_what_it_shards(stage, bytes_a_parameter):
    before, after = eight_gpus(stage - 1).peak_bytes, eight_gpus(stage).peak_bytes
    print(f"stage {stage}: from {before / GIB:.2f} to {after / GIB:.2f} GiB")
    assert before - after > 0.6 * bytes_a_parameter * PARAMETERS * 7 / 8


@pytest.mark.parametrize("gpu", ["a100", "h100"])
def test_most_collectives_run_beside_matmuls_at_stage_3(gpu):
    changes = {"data__batch_size": 16, "data__seq_len": 2048, "sharding__zero_stage": 3, "memory__remat": "auto"}
    built = fastest_that_fits(absent.step_builder(absent.gpus(gpu, 8), support.QWEN_15B, **changes))
    table_share = 151_936 * 1536 / PARAMETERS  # nothing can run beside its gather or its scatter
    assert 0.95 * table_share < exposed_collective_share(built.compiled) <= 0.25


def test_without_the_scheduler_an_a100_hides_nothing():
    builder = absent.step_builder(absent.gpus("a100", 8), support.QWEN2, sharding__zero_stage=3, data__batch_size=8)
    program = dataclasses.replace(builder.step, compiler_options={})
    assert exposed_collective_share(program.compile()) > 0.999


@pytest.mark.parametrize(("within_host", "most_gib"), [(False, 6.4), (True, 19)])
def test_7b_on_eight_hosts_of_eight(within_host, most_gib):
    changes = {"data__batch_size": 64, "data__seq_len": 4096, "sharding__within_host": within_host}
    built = fastest_that_fits(
        absent.step_builder(absent.gpus("h100", 64, 8), support.QWEN_7B, sharding__zero_stage=3, **changes)
    )
    print(f"{built.peak_bytes / GIB:.2f} GiB")
    assert built.peak_bytes < most_gib * GIB
    between_hosts = {each.loop_depth for each in heavy(built) if each.kind == "all-reduce"}
    assert between_hosts == ({STEP} if within_host else set())


def test_qlora_gathers_its_weights_quantised():
    qlora = {"lora__rank": 16, "lora__quantize_base": True, "sharding__zero_stage": 3, "training__deterministic": True}
    built = fastest_that_fits(absent.step_builder(absent.gpus("h100", 8), data__batch_size=16, **qlora))
    gathers = [line for line in built.compiled.as_text().splitlines() if " all-gather" in line]
    assert any("u8[" in line for line in gathers) and not any("[4864,896]" in line for line in gathers)


@pytest.mark.parametrize("stage", [1, 3])
def test_muon_needs_less_memory_than_adamw_and_gathers_no_more(stage):
    changes = {"data__batch_size": 8, "training__gradient_accumulation": 2, "sharding__zero_stage": stage}
    muon = absent.step_builder(absent.gpus("h100", 8), support.QWEN_15B, optimizer__name="muon", **changes)
    muon, adamw = fastest_that_fits(muon), eight_gpus(stage)
    print(f"{muon.peak_bytes / GIB:.2f} GiB against {adamw.peak_bytes / GIB:.2f}")
    assert muon.peak_bytes < adamw.peak_bytes
    assert {each.kind for each in heavy(muon)} == {each.kind for each in heavy(adamw)} | {"all-to-all"}
