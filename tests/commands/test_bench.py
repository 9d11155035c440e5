import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import events, flags

import jtrain
from jtrain.commands import bench as benchmark
from jtrain.jobs.language import LanguageJob
from jtrain.main import main
from jtrain.train import trainer
from jtrain.train.hooks import Listeners


class Clock:
    """It stands still, but a step, a validation or a write to disk takes a second."""

    seconds = 1

    def perf_counter(self):
        return self.seconds

    def taking_a_second(self, function):
        def timed(*arguments):
            self.seconds += 1
            return function(*arguments)

        return timed


@pytest.fixture
def bench(monkeypatch, capsys):
    clock = Clock()
    for module in (benchmark, trainer):
        monkeypatch.setattr(module, "time", clock)
    for name in ("start_step", "validate"):
        monkeypatch.setattr(LanguageJob, name, clock.taking_a_second(getattr(LanguageJob, name)))
    monkeypatch.setattr(benchmark, "os", SimpleNamespace(urandom=os.urandom, fsync=clock.taking_a_second(os.fsync)))

    def bench(config, *arguments):
        assert main(["bench", *flags(config), "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    return bench


def test_the_prediction_counts_what_the_run_does(bench, make_config, data, tmp_path):
    config = make_config(data__val=data, training__epochs=3, training__eval_interval=4)
    result = bench(config, "--steps=3")
    assert not (tmp_path / "run").exists()
    run = jtrain.fit(config)
    assert result["step_seconds"] == {"median": 1, "min": 1, "max": 1}
    assert result["tokens_per_second"] == sum(event["tokens"] for event in events(config, "step")[1:4]) / 3
    parts = result["predicted_parts"]
    assert (parts["steps"], parts["validation"]) == (run.step, len(events(config, "eval"))) == (9, 4)
    assert result["predicted_seconds"] == pytest.approx(sum(parts.values())) and parts["saving"] > 0
    assert result["peak_bytes"] > result["compiled_peak_bytes"] == run.facts["peak_bytes"]


@pytest.mark.slow
def test_it_times_the_real_loop_past_the_runs_end_and_saves_nothing(bench, make_config, monkeypatch):
    seen, send = [], Listeners.send
    monkeypatch.setattr(Listeners, "send", lambda self, event: seen.append(event["type"]) or send(self, event))
    result = bench(make_config(training__save_interval=1, training__max_steps=2), "--steps=4")
    assert seen.count("step") == 5 and "checkpoint" not in seen and "complete" not in seen
    assert result["total_steps"] == 2


@pytest.mark.slow
def test_a_token_budget_sets_the_length(bench, make_config):
    result = bench(make_config(), "--tokens=1e6")
    assert result["predicted_parts"]["steps"] == pytest.approx(1e6 / result["tokens_per_second"], abs=1)


@pytest.mark.parametrize("flag", ["--steps=0", "--tokens=nan", "--tokens=0"])
def test_a_bad_count_is_refused(flag, make_config, capsys):
    assert main(["bench", *flags(make_config()), flag]) == 2
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.slow
def test_compiled_code_is_kept_by_default(tmp_path):
    program = "import jax, jtrain; jax.jit(abs)(1); jtrain.start(jtrain.default_config()); jax.jit(lambda x: x + 1)(1)"
    environment = {name: value for name, value in os.environ.items() if name != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", program], env=environment | {"JTRAIN_CACHE_DIR": str(tmp_path)}, check=True)
    assert any((tmp_path / "compiled").glob("*lambda*"))
