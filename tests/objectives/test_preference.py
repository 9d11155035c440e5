"""Against the definitions in float64, on each reply as a sequence of its own."""

import numpy as np
import numpy_model
import pytest
import support
from scipy.special import log_expit, log_softmax

import jtrain
from jtrain.errors import UserError
from jtrain.parallel.layout import Layout

PAIRS = support.token_pairs(7)


def log_probs(folder, pair, side):
    """Of the prompt's tokens after its first, and of the reply's."""
    ids, start = pair["prompt_ids"] + pair[f"{side}_ids"], len(pair["prompt_ids"])
    each = log_softmax(numpy_model.logits(folder, ids), axis=1)[np.arange(len(ids) - 1), ids[1:]]
    return each[: start - 1], each[start - 1 :]


def expected_loss(policy, reference, name, loss="sigmoid", beta=0.1, label_smoothing=0, gamma=0.5, sft_weight=None):
    chosen, rejected = ([log_probs(policy, pair, side) for pair in PAIRS] for side in ("chosen", "rejected"))
    sums, lengths = (np.array([[f(reply) for _, reply in side] for side in (chosen, rejected)]) for f in (np.sum, len))
    supervised = np.concatenate([np.concatenate(both if name == "orpo" else both[1:]) for both in chosen])
    sft = -supervised.mean() * (float(name == "orpo") if sft_weight is None else sft_weight)
    (c, r), e = sums / lengths, label_smoothing
    if name == "orpo":
        return sft - beta * log_expit(c - r - np.log1p(-np.exp(c)) + np.log1p(-np.exp(r))).mean()
    if name == "simpo":
        return sft - ((1 - e) * log_expit(beta * (c - r) - gamma) + e * log_expit(gamma - beta * (c - r))).mean()
    ratios = sums - [[log_probs(reference, pair, side)[1].sum() for pair in PAIRS] for side in ("chosen", "rejected")]
    d = np.subtract(*ratios)
    losses = {
        "sigmoid": -log_expit(beta * d),
        "hinge": np.maximum(0, 1 - beta * d),
        "ipo": (np.subtract(*(ratios / lengths)) - 1 / (2 * beta)) ** 2,
        "robust": (-(1 - e) * log_expit(beta * d) + e * log_expit(-beta * d)) / (1 - 2 * e),
    }
    return sft + losses[loss].mean()


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    return support.write_model(tmp_path_factory.mktemp("other"), seed=5, num_hidden_layers=1, tie_word_embeddings=False)


@pytest.fixture
def pairs_config(make_config, tmp_path):
    """Each step has all pairs, in micro-batches that they do not fill."""
    path = support.write_jsonl(tmp_path / "pairs.jsonl", PAIRS)
    shape = {"data__packing": True, "data__batch_size": 3, "training__gradient_accumulation": 3}
    usual = shape | {"data__train": path, "data__val": path, "objective__name": "dpo", "training__max_steps": 1}
    return lambda run="run", **changes: make_config(run, **usual | changes)


@pytest.mark.parametrize(
    "keys",
    [
        {"name": "dpo", "sft_weight": 0.3},
        {"name": "dpo", "loss": "hinge", "beta": 0.7},
        {"name": "dpo", "loss": "ipo", "beta": 0.4},
        {"name": "dpo", "loss": "robust", "label_smoothing": 0.2},
        {"name": "simpo", "beta": 2.0, "gamma": 0.8, "label_smoothing": 0.1},
        {"name": "orpo"},
    ],
    ids=lambda keys: keys.get("loss", keys["name"]),
)
def test_the_loss_and_its_slope_are_the_definitions(keys, base, other, pairs_config):
    """One small step of plain SGD lowers the loss by the rate times the gradient's squared norm."""
    changes = {f"objective__{name}": value for name, value in keys.items()} | support.PLAIN_SGD
    changes |= {"optimizer__lr": 1e-4} | ({"objective__reference": other} if keys["name"] == "dpo" else {})
    result = jtrain.fit(config := pairs_config(**changes))
    before, after = (expected_loss(policy, other, **keys) for policy in (base, result.output_dir / "final"))
    assert [*support.logged(config), result.initial_val_loss, result.val_loss] == pytest.approx(
        [before, before, after], abs=1e-5
    )
    assert before - after == pytest.approx(1e-4 * support.logged(config, "grad_norm")[0] ** 2, rel=0.02)
    assert support.logged(config, "targets") == [len(PAIRS)]


def test_the_scalars_are_trls(base, other, pairs_config):
    jtrain.fit(config := pairs_config(objective__reference=other, objective__sft_weight=0.3))
    ours, theirs = (
        np.array([[log_probs(model, pair, side)[1].sum() for pair in PAIRS] for side in ("chosen", "rejected")])
        for model in (base, other)
    )
    chosen, rejected = 0.1 * (ours - theirs)
    expected = {"chosen": chosen, "rejected": rejected, "margins": chosen - rejected, "accuracies": chosen > rejected}
    expected = {f"rewards/{name}": x for name, x in expected.items()} | {
        "logps/chosen": ours[0],
        "logps/rejected": ours[1],
    }
    (scalars,) = support.logged(config, "scalars")
    assert {name: scalars[name] for name in expected} == pytest.approx(
        {n: x.mean() for n, x in expected.items()}, abs=1e-4
    )


@pytest.mark.parametrize("backend", ["xla", "pallas"])
def test_packed_equals_unpacked(backend, pairs_config):
    usual = {"training__max_steps": 3, "optimizer__eps": 1e-5, "data__val": None}
    jtrain.fit(unpacked := pairs_config("unpacked", data__packing=False, **usual))
    packed = pairs_config("packed", kernels__attention=backend, data__seq_len=64, data__batch_size=1, **usual)
    jtrain.fit(packed)
    support.assert_same_run(packed, unpacked)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {"training__mixed_precision": "bf16"},
        support.METHODS["qlora"] | {"memory__offload": "all"},
    ],
    ids=["full in bf16", "qlora"],
)
def test_the_reference_is_the_model_at_step_0_also_after_a_resume(changes, pairs_config):
    unbroken, broken = (pairs_config(run, training__max_steps=3, **changes) for run in ("unbroken", "broken"))
    result = jtrain.fit(unbroken)
    support.train_until(broken, 2)
    jtrain.fit(broken)
    losses = support.logged(unbroken)
    assert result.initial_val_loss == pytest.approx(np.log(2), abs=1e-6) and losses[2] < losses[1] < losses[0]
    support.assert_same_tensors(support.final_tensors(broken), support.final_tensors(unbroken))
    for best in (False, True):
        assert jtrain.load(result.output_dir, best=best).evaluate().loss == pytest.approx(
            result.val_loss, abs=1e-2 * best + 1e-5
        )


@pytest.mark.slow
def test_going_on_from_an_adapter_takes_a_frozen_copy_of_it(make_config, pairs_config, tmp_path):
    sft = jtrain.fit(make_config("sft", lora__rank=4, optimizer__lr=0.01, training__max_steps=2)).output_dir
    usual = {"lora__adapter": sft / "final", "training__max_steps": 3, "optimizer__eps": 1e-5}
    result = jtrain.fit(implied := pairs_config("implied", **usual))
    jtrain.fit(named := pairs_config("named", objective__reference=sft, **usual))
    assert support.logged(implied)[0] == pytest.approx(np.log(2), abs=1e-6)
    support.assert_same_run(implied, named)
    assert jtrain.load(result.output_dir).evaluate().loss == pytest.approx(result.val_loss, abs=1e-6)
    jtrain.load(result.output_dir).export(tmp_path / "merged", merge=True)


def test_new_adapters_need_no_second_model():
    step = support.step_builder(Layout.local(), objective__name="dpo", lora__rank=4).step
    assert step.reference.weights == {}


def test_a_resume_refuses_another_loss_or_reference(other, pairs_config):
    support.train_until(pairs_config(training__max_steps=2), 1)
    for change, named in (({"objective__beta": 0.5}, "the loss"), ({"objective__reference": other}, "reference model")):
        with pytest.raises(UserError, match=f"Changed since step 1.*{named}"):
            jtrain.fit(pairs_config(training__max_steps=2, **change))
