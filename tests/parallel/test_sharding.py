"""One config means the same run on any devices."""

import shutil

import jax
import pytest
import support
from support import assert_same_run, assert_same_tensors, events

import jtrain
from jtrain.config.schema import ShardingSettings
from jtrain.parallel.layout import Layout, device_bytes
from jtrain.parameters import LAYERS, Kind, Parameter


@pytest.mark.parametrize("stage", [pytest.param(stage, marks=pytest.mark.slow) for stage in (0, 1, 2)] + [3])
@pytest.mark.parametrize("method", ["full", pytest.param("qlora", marks=pytest.mark.slow)])
def test_each_stage_on_four_devices_equals_one_device(method, stage, one_device_run, use_devices, tmp_path):
    reference = one_device_run(method)
    use_devices(4)
    jtrain.fit(config := support.variant(reference, tmp_path, data__val=None, sharding__zero_stage=stage))
    assert_same_run(config, reference)


@pytest.mark.slow
def test_sharding_within_hosts_validates_and_answers_the_same(one_device_run, use_devices, tmp_path):
    reference = one_device_run("full")
    use_devices(4, hosts=2)
    jtrain.fit(config := support.variant(reference, tmp_path, sharding__zero_stage=3, sharding__within_host=True))
    assert_same_run(config, reference)
    assert events(config, "eval")[-1]["val_loss"] == pytest.approx(events(reference, "eval")[-1]["val_loss"], abs=1e-5)
    assert [e["text"] for e in events(config, "sample")] == [e["text"] for e in events(reference, "sample")] != []


@pytest.mark.slow
def test_a_save_on_four_devices_resumes_on_any_number_at_any_stage(one_device_run, use_devices, tmp_path):
    reference = one_device_run("full")
    use_devices(4)
    support.train_until(support.variant(reference, tmp_path / "saved", data__val=None, sharding__zero_stage=3), 1)
    for devices, stage in ((1, 0), (2, 1), (8, 2)):
        use_devices(devices)
        copy = shutil.copytree(tmp_path / "saved", tmp_path / str(devices))
        jtrain.fit(config := support.variant(reference, copy, data__val=None, sharding__zero_stage=stage))
        assert events(config, "resume")
        assert_same_run(config, reference)


@pytest.mark.slow
def test_new_weights_are_born_in_their_shards_and_do_not_depend_on_them(make_config, use_devices):
    def first_state(devices):
        use_devices(devices)
        with jtrain.build(make_config(model__init="random", sharding__zero_stage=3, training__max_steps=1)) as trainer:
            return trainer._state

    whole, sharded = first_state(1), first_state(4)
    assert device_bytes(sharded) < 0.26 * device_bytes(whole)
    assert_same_tensors(sharded.weights, whole.weights)


@pytest.mark.slow
def test_matrices_that_the_devices_do_not_divide_stay_whole_aloud(one_device_run, use_devices, tmp_path, capsys):
    reference = one_device_run("full")
    use_devices(3)
    jtrain.fit(config := support.variant(reference, tmp_path, data__val=None, sharding__zero_stage=3))
    assert_same_run(config, reference)
    assert "3 devices divide neither side" in capsys.readouterr().err


def test_the_split_follows_the_shape_and_spares_the_layers():
    shapes = {"layers.a": (4, 8, 8), "layers.b": (4, 14, 8), "layers.c": (4, 14, 6), "layers.d": (4, 8), "e": (4, 8)}
    parameters = {name: Parameter(Kind.MATRIX, shape, (), (LAYERS,) * ("." in name)) for name, shape in shapes.items()}
    placed = Layout.of(jax.devices()[:4]).sharded(ShardingSettings(zero_stage=3), parameters).placed(parameters)
    shards = [array.sharding.shard_shape(array.shape) for array in map(placed.get, shapes)]
    assert shards == [(4, 2, 8), (4, 14, 2), (4, 14, 6), (4, 8), (1, 8)]


@pytest.mark.slow
@pytest.mark.parametrize("objective", support.OBJECTIVES)
def test_each_objective_on_four_devices_at_stage_3_equals_one_device(
    objective, one_device_objective, use_devices, tmp_path
):
    reference = one_device_objective(objective)
    use_devices(4)
    jtrain.fit(config := support.variant(reference, tmp_path, sharding__zero_stage=3))
    support.assert_same_objective(config, reference)
