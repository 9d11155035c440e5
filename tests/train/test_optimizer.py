"""The optimisers against optax's own, and Muon on a mesh."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import support
from support import assert_same_tensors, final_tensors, logged

import jtrain
from jtrain.config.schema import OptimizerSettings, ShardingSettings
from jtrain.models.architecture import parse_architecture
from jtrain.models.lora import LoraSpec
from jtrain.models.spec import spec_of
from jtrain.parallel.layout import Layout, Role
from jtrain.parameters import LAYERS, Kind, Parameter
from jtrain.train.optimizer import make_chain

RATE = 0.1


def descend(optimizer, weights):
    state = optimizer.init(weights)
    for _ in range(3):
        updates, state = optimizer.update(jax.tree.map(lambda x: jnp.sin(3 * x), weights), state, weights)
        weights = optax.apply_updates(weights, updates)
    return weights


def random_weights(parameters):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(x.shape, np.float32) for name, x in parameters.items()}


def ours(parameters, weights, devices=1, stage=0, **keys):
    layout = Layout.of(jax.devices()[:devices]).sharded(ShardingSettings(zero_stage=stage), parameters)
    chain = make_chain(OptimizerSettings(**keys), lambda _: RATE, parameters, layout)
    return jax.jit(lambda x: descend(chain, x))(jax.device_put(weights, layout.shardings(weights, Role.OPTIMIZER)))


def stacked(*shape):
    return Parameter(Kind.MATRIX, shape, (), (LAYERS, "out", "in"))


@pytest.mark.parametrize(
    ("keys", "reference"),
    [
        ({"name": "adam"}, optax.adam(RATE)),
        ({"name": "sgd", "momentum": 0.9}, optax.sgd(RATE, 0.9)),
        ({"name": "rmsprop", "beta2": 0.9, "momentum": 0.5}, optax.rmsprop(RATE, eps_in_sqrt=False, momentum=0.5)),
        ({"name": "adagrad"}, optax.adagrad(RATE, 0.0, 1e-16)),
        ({"name": "lamb", "weight_decay": 0.1}, optax.lamb(RATE, eps=1e-8, weight_decay=0.1)),
        ({"name": "muon", "momentum": 0.8}, optax.contrib.muon(RATE, beta=0.8, consistent_rms=0.2)),
    ],
    ids=lambda value: value["name"] if isinstance(value, dict) else "",
)
def test_each_optimiser_treats_stacked_layers_as_optax_treats_separate_ones(keys, reference):
    parameters = {"w": stacked(2, 4, 6)}
    layers = random_weights(parameters)["w"] * np.float32([[[1]], [[3]]])
    expected = jax.jit(lambda x: descend(reference, x))(list(layers))
    np.testing.assert_allclose(ours(parameters, {"w": layers}, **keys)["w"], expected, atol=1e-5)


@pytest.mark.parametrize(
    "lora", [None, LoraSpec(4, 8, ("q_proj", "down_proj"), token_ids=(1, 2))], ids=["full", "lora"]
)
def test_a_models_matrices_get_optaxs_muon_and_the_rest_its_adamw(lora):
    """The reference sorts the tensors by their names in the files, and so knows nothing of what is declared."""
    parameters = spec_of(parse_architecture(support.QWEN2, ""), lora).trainable
    weights = random_weights(parameters)

    def unstacked(arrays):
        layers = {name: arrays[name] if x.is_stacked else [arrays[name]] for name, x in parameters.items()}
        return {
            n: tensor for name, x in parameters.items() for n, tensor in zip(x.file_names, layers[name], strict=True)
        }

    def group(name):
        is_matrix = name.endswith(("_proj.weight", "lora_A.weight", "lora_B.weight"))
        return "muon" if is_matrix else "adamw" if name.endswith("embed_tokens.weight") else "adam"

    rules = {
        "muon": optax.contrib.muon(RATE, weight_decay=0.1, consistent_rms=0.2),
        "adamw": optax.adamw(RATE, b2=0.9, weight_decay=0.1),
        "adam": optax.adam(RATE, b2=0.9),
    }
    reference = optax.partition(rules, {name: group(name) for name in unstacked(weights)})
    expected = jax.jit(lambda x: descend(reference, x))(unstacked(weights))
    actual = ours(parameters, weights, name="muon", weight_decay=0.1, beta2=0.9)
    assert_same_tensors(unstacked(actual), expected, atol=2e-5)


@pytest.mark.parametrize("stage", [0, 1])
def test_muons_update_on_four_devices_equals_that_on_one(stage):
    """Fewer layers than devices and more, a split along either side or neither, and a matrix with no layers."""
    parameters = {"a": stacked(3, 8, 12), "b": stacked(6, 14, 8), "c": stacked(4, 6, 10)}
    parameters["d"] = Parameter(Kind.MATRIX, (16, 8), ())
    weights = random_weights(parameters)
    sharded = ours(parameters, weights, devices=4, stage=stage, name="muon")
    assert sharded["b"].sharding.shard_shape((6, 14, 8)) == (6, 14, 2 if stage else 8)
    assert_same_tensors(sharded, ours(parameters, weights, name="muon"), atol=1e-5)


@pytest.fixture(scope="module")
def muon_run(base, data, tmp_path_factory):
    # A larger epsilon keeps Adam from blowing up the rounding error in gradients that are really zero.
    keys = {"optimizer__name": "muon", "optimizer__weight_decay": 0.1, "optimizer__eps": 1e-5, "training__epochs": 2}
    jtrain.fit(config := support.make_config(base, data, tmp_path_factory.mktemp("muon"), **keys))
    assert logged(config)[3] < logged(config)[0]
    return config


@pytest.mark.parametrize("stage", [pytest.param(stage, marks=pytest.mark.slow) for stage in (0, 1, 2)] + [3])
def test_a_muon_run_goes_on_at_each_stage_on_four_devices_as_on_one(stage, muon_run, use_devices, tmp_path):
    support.train_until(support.variant(muon_run, tmp_path), 1)
    use_devices(4)
    jtrain.fit(config := support.variant(muon_run, tmp_path, sharding__zero_stage=stage))
    assert support.events(config, "resume")
    support.assert_same_run(config, muon_run)


@pytest.mark.slow
def test_muon_works_with_its_state_in_bf16_and_on_the_host(muon_run, tmp_path):
    jtrain.fit(config := support.variant(muon_run, tmp_path, memory__state_dtype="bf16", memory__offload="optimizer"))
    assert logged(config) == pytest.approx(logged(muon_run), abs=0.02)
    assert final_tensors(config).keys() == final_tensors(muon_run).keys()


@pytest.mark.slow
def test_adams_checkpoint_does_not_resume_under_muon(make_config):
    support.train_until(make_config(), 1)
    with pytest.raises(jtrain.UserError, match="state of another optimizer"):
        jtrain.fit(make_config(optimizer__name="muon"))
