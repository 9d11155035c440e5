import numpy as np
import numpy_model
import pytest
import support
from scipy.special import log_softmax, rel_entr

import jtrain
from jtrain.data.tokenizer import byte_tokenizer
from jtrain.errors import UserError

RECORDS = support.ragged_records(5)


def expected_loss(student, teacher, rows, beta=0, temperature=1, sft_weight=0):
    losses = []
    for record in RECORDS:
        ids, places = record["input_ids"], np.flatnonzero(np.array(record["labels"][1:]) != -100)
        logits = [numpy_model.logits(folder, ids)[places, :rows] for folder in (student, teacher)]
        s, t = (np.exp(log_softmax(x / temperature, axis=1)) for x in logits)
        m = (1 - beta) * s + beta * t
        between = beta * rel_entr(t, m) + (1 - beta) * rel_entr(s, m)
        cross_entropy = -log_softmax(logits[0], axis=1)[np.arange(len(places)), np.array(ids)[places + 1]]
        losses += [*({0: rel_entr(t, s), 1: rel_entr(s, t)}.get(beta, between).sum(1) + sft_weight * cross_entropy)]
    return np.mean(losses)


@pytest.fixture
def distill_config(make_config, tmp_path):
    path = support.write_jsonl(tmp_path / "records.jsonl", RECORDS)
    usual = {"data__train": path, "data__val": path, "data__batch_size": 3, "training__gradient_accumulation": 2}
    usual |= {"objective__name": "distill", "training__max_steps": 1}
    return lambda run="run", **changes: make_config(run, **usual | changes)


@pytest.mark.parametrize(
    ("keys", "teachers_rows", "rows"),
    [({}, 272, 272), ({"beta": 1}, 288, 259), ({"beta": 0.3, "temperature": 2, "sft_weight": 0.5}, 260, 259)],
)
def test_the_loss_and_its_slope_are_the_definitions(keys, teachers_rows, rows, base, distill_config, tmp_path):
    """Tables that differ are cut to the tokenizer's 259 tokens."""
    teacher = support.write_model(tmp_path / "teacher", 1, hidden_size=128, vocab_size=teachers_rows)
    changes = (
        {f"objective__{name}": value for name, value in keys.items()} | support.PLAIN_SGD | {"optimizer__lr": 1e-3}
    )
    result = jtrain.fit(config := distill_config(objective__teacher=teacher, **changes))
    before, after = (expected_loss(student, teacher, rows, **keys) for student in (base, result.output_dir / "final"))
    assert [*support.logged(config), result.val_loss] == pytest.approx([before, after], abs=1e-5)
    assert before - after == pytest.approx(1e-3 * support.logged(config, "grad_norm")[0] ** 2, rel=0.02)
    assert jtrain.load(result.output_dir).evaluate().loss == pytest.approx(after, abs=1e-5)


def test_a_teacher_in_nf4_is_the_base_of_a_qlora_student(base, distill_config):
    student = {"lora__rank": 4, "lora__quantize_base": True, "lora__double_quantize": True, "objective__teacher": base}
    dense, quantised = (
        jtrain.fit(distill_config(str(flag), objective__quantize_teacher=flag, **student)) for flag in (False, True)
    )
    assert abs(quantised.initial_val_loss) < 1e-6 and dense.initial_val_loss > 1e-3


def test_a_teacher_with_another_tokenizer_is_refused_before_any_work(distill_config, tmp_path):
    teacher = support.write_model(tmp_path / "teacher")
    byte_tokenizer().with_tokens(["<think>"]).save(teacher)
    with pytest.raises(UserError, match=r"objective\.teacher: it has another tokenizer: '<think>' is token 259"):
        jtrain.fit(distill_config(objective__teacher=teacher))
    assert not (tmp_path / "run").exists()


def test_on_policy_the_loss_is_on_the_students_own_completions(base, tmp_path):
    changes = {"training__max_steps": 1, "generation__temperature": 0, "training__shuffle": False}
    result = jtrain.fit(config := support.objective_config("on_policy", base, tmp_path, **changes))
    divergences = []
    for record in support.read_jsonl(config.data.train)[:2]:
        ids = byte_tokenizer().encode(record["prompt"])
        for _ in range(6):
            s, t = (log_softmax(numpy_model.logits(x, ids)[-1, :259]) for x in (base, tmp_path / "teacher"))
            divergences.append(rel_entr(np.exp(s), np.exp(t)).sum())
            ids.append(int(s.argmax()))
    assert support.logged(config) == pytest.approx([np.mean(divergences)], abs=1e-5)
    assert jtrain.load(result.output_dir).evaluate().loss == pytest.approx(result.val_loss, abs=1e-5)
