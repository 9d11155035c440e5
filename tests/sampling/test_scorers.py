import functools
import math

import numpy as np
import pytest
import scipy.stats

from jtrain import UserError
from jtrain.data.prompts import Prompt
from jtrain.events import describe_difference
from jtrain.sampling.intervals import estimate, paired_difference
from jtrain.sampling.scorers import find_scorers

PROMPTS = [Prompt(f"val.jsonl, line {n}", {"level": n}, written=f"q{n}", reference=f"a{n}") for n in (1, 2, 3)]


def score(metric, prompts=PROMPTS, texts=("a1", "b", "a3")):
    (scorer,) = find_scorers([metric])
    scorer.require_suited(prompts)
    return scorer(prompts, texts, [[7]] * len(prompts))


@pytest.mark.parametrize(
    ("name", "answer", "reference", "expected"),
    [
        ("exact_match", " Paris\n", "Paris", 1),
        ("exact_match", "paris", "Paris", 0),
        ("exact_match", "<think>Rome?</think>\n\nParis", "<think>hm</think>Paris", 1),
        ("contains", "It is PARIS.", "Paris", 1),
        ("contains", "首都是北京。", "北京", 1),
        ("contains", "I know", "no", 0),
        *(("contains", answer, "4", 0) for answer in ("14", "4.5", "0.4", "4,000", "is -4")),
        ("contains", "It is 4.", "4", 1),
        ("final_number", "3 boxes cost $1,200.50.", "2 * 600.25\n#### 1200.5", 1),
        ("final_number", "#### 18 eggs in 2 days", "#### 18", 1),
        ("final_number", "#### 1. Eggs\nSo there are 18.", "18", 1),
        ("final_number", "\\boxed{1{,}000} after 3 steps", "1000", 1),
        ("final_number", "It is -5", "5", 0),
        ("final_number", "a loss: -$5", "−5", 1),
        ("final_number", "pages 3-5", "5", 1),
        ("final_number", "1,2,3", "3", 1),
        ("final_number", ".5", "0.50", 1),
        ("final_number", "it is...5", "5", 1),
        ("final_number", "\\boxed{\\frac{1}{4}}", "\\boxed{\\dfrac{3}{4}}", 0),
        ("final_number", "-\\frac{1}{2}", "-0.5", 1),
        ("final_number", "1/2", "7/2", 0),
        ("final_number", "1/0", "1", 0),
        ("contains", "café", "caf", 0),
        ("contains", "答案是4个", "4", 1),
        ("final_number", "none", "0", 0),
        pytest.param("final_number", "9" * 10_000, "9", 0, id="long number"),
        ("valid_json", '{"a": [1]}', None, 1),
        *(("valid_json", answer, None, 0) for answer in ("{'a': 1}", "NaN", "", "```json\n{}\n```")),
        pytest.param("valid_json", "[" * 100_000, None, 0, id="deep"),
        ("json_match", '{"b": 1.0,\n"a": [true]}', '{"a": [true], "b": 1}', 1),
        ("json_match", '{"a": 1}', '{"a": true}', 0),
        ("json_match", "[2, 1]", "[1, 2]", 0),
        ("json_match", "oops", "null", 0),
    ],
)
def test_built_in_scorers(name, answer, reference, expected):
    assert score(name, [Prompt("here", {}, reference=reference)], [answer]) == [expected]


def test_a_record_without_a_usable_reference_has_no_score():
    prompts = [Prompt("here", {}, reference=reference) for reference in ("7", "seven", None)]
    assert score("final_number", prompts, ["7"] * 3) == [1, None, None]
    with pytest.raises(UserError, match="no record has one with a number"):
        score("final_number", prompts[1:], ["7"] * 2)


def test_what_a_scorer_is_given():
    given, question = {}, [{"role": "user", "content": "q"}]

    def noting(**arguments):
        given.update(arguments)
        return np.array([True, False])

    chat = Prompt("here", {"topic": "x"}, written=question, reference="r")
    assert score(noting, [PROMPTS[0], chat], ["a", "b"]) == [1, 0]
    assert given == {
        "prompts": ["q1", question],
        "completions": ["a", [{"role": "assistant", "content": "b"}]],
        "references": ["a1", [{"role": "assistant", "content": "r"}]],
        "completion_ids": [[7], [7]],
        "level": [1, None],
        "topic": [None, "x"],
    }
    assert given["prompts"][1] is not question


def test_kinds_of_function(tmp_path):
    async def later(level):
        return level

    (tmp_path / "neighbour_of_scorers.py").write_text("HALF = 0.5")
    (tmp_path / "a:b.py").write_text("from neighbour_of_scorers import HALF\ndef half(level): return [HALF] * 3")
    assert score(later) == [1, 2, 3] and score(f"{tmp_path}/a:b.py:half") == [0.5] * 3
    assert score(functools.partial(lambda level, by: (by * n for n in level), by=2)) == [2, 4, 6]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda level: [1 / (n - 2) for n in level], r"failed on val.jsonl, line 2, whose answer is 'b': ZeroDiv"),
        (lambda level: [1, 1], r"returned 2 scores for the 3 records from val.jsonl, line 1"),
        (lambda level: 0.5, "returned a float"),
        (lambda level: [1, 1, math.nan], "returned nan for val.jsonl, line 3"),
        (lambda level: [1, "1", 1], "returned '1' for val.jsonl, line 2"),
        (lambda level: [[1], 1, 1], r"returned \[1\] for val.jsonl, line 1"),
        (lambda solution: [], "takes solution, which it will not get.*references, level"),
    ],
)
def test_a_faulty_scorer_is_named_with_its_record(function, message):
    function.__name__ = "mine"
    with pytest.raises(UserError, match=f"The scorer mine {message}"):
        score(function)


def test_bad_names(tmp_path):
    (tmp_path / "good.py").write_text("def accuracy(): ...")
    (tmp_path / "bad.py").write_text("\nimport no_such_module")
    for metrics, message in (
        (["exact_mach"], "Did you mean exact_match"),
        ([f"{tmp_path}/good.py:acuracy"], "Did you mean accuracy"),
        ([f"{tmp_path}/bad.py:f"], "line 2: ModuleNotFoundError"),
        ([f"{tmp_path}/none.py:f"], "There is no file"),
        ([lambda: 1, lambda: 2], "Two metrics"),
    ):
        with pytest.raises(UserError, match=message):
            find_scorers(metrics)


@pytest.mark.parametrize("right", [0, 10, 16])
def test_an_accuracy_has_wilsons_interval(right):
    low, high = scipy.stats.binomtest(right, 16).proportion_ci(method="wilson")
    expected = {"mean": right / 16, "low": low, "high": high, "count": 16}
    assert estimate([1.0] * right + [None] + [0.0] * (16 - right)) == pytest.approx(expected)


def test_other_scores_have_students_interval():
    first, second = np.random.default_rng(0).normal(size=(2, 9))
    own, paired = estimate(first.tolist()), paired_difference([*first, None, 1], [*second, 1, None])
    assert (own["low"], own["high"]) == pytest.approx(scipy.stats.ttest_1samp(first, 0).confidence_interval())
    assert (paired["low"], paired["high"]) == pytest.approx(scipy.stats.ttest_rel(first, second).confidence_interval())
    assert paired["count"] == 9 and estimate([None]) == {"mean": None, "low": None, "high": None, "count": 0}


def test_a_paired_difference_of_accuracies_covers_the_truth():
    random, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        outcomes = np.array([[1, 0], [0, 1], [1, 1], [0, 0]])[random.choice(4, 30, p=[0.2, 0.05, 0.45, 0.3])]
        interval = paired_difference(*outcomes.T.tolist())
        covered += interval["low"] <= 0.15 <= interval["high"]
    assert 935 <= covered <= 985


@pytest.mark.parametrize(
    ("gained", "lost", "verdict"),
    [(4, 0, "within the noise"), (0, 0, "within the noise"), (9, 1, "better"), (0, 7, "worse")],
)
def test_verdicts_agree_with_the_sign_test(gained, lost, verdict):
    same = [1] * (16 - gained - lost)
    difference = paired_difference([1] * gained + [0] * lost + same, [0] * gained + [1] * lost + same)
    assert describe_difference(difference).endswith(verdict)
    if gained + lost:
        assert (scipy.stats.binomtest(gained, gained + lost).pvalue > 0.05) == ("noise" in verdict)
