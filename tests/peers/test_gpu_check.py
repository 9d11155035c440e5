import importlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import types
import venv
from pathlib import Path

import jax
import psutil
import pytest
from support import ROOT

from jtrain.data.readers.formats import Reader
from jtrain.errors import UserError
from jtrain.hf.safetensors import TensorFiles, write_file

SCRIPT = ROOT / "scripts" / "gpu_check.py"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module


def python_without(folder, *packages):
    """An interpreter with this one's packages, but for those named and jtrain."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name.lower() for name in ("jtrain", *packages)):
            (site / entry.name).symlink_to(entry)
    return folder / "bin" / "python"


def run(python, folder, *flags, **environment):
    command = [python, SCRIPT, "--output=out/report.json", *flags]
    return subprocess.run(command, cwd=folder, env=os.environ | environment, capture_output=True, text=True)


def test_the_parts_run_small_in_a_bare_checkout_and_leave_the_users_caches_alone(tmp_path):
    python = python_without(tmp_path / "venv", "zstandard", "tensorboardx")
    assert subprocess.run([python, "-c", "import jtrain"], cwd=tmp_path, capture_output=True).returncode
    user, temporary = tmp_path / "user", tmp_path / "temporary"
    temporary.mkdir()
    caches = dict.fromkeys(("HOME", "JTRAIN_CACHE_DIR", "JTRAIN_HOME", "JAX_COMPILATION_CACHE_DIR"), str(user))
    quickly = {"XLA_FLAGS": "--xla_backend_optimization_level=0", "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    # `job:offload` is `job:full` with two more keys.
    only = ["job:qlora", "job:offload", "attention:xla", "attention:cudnn", "nf4", "rates", "peer", "step", "profile"]
    flags = ["--small", "--minutes=30", "--only", *only, "fused:norm", "sampling", "objectives", "families"]
    ended = run(python, tmp_path, *flags, TMPDIR=str(temporary), **caches, **quickly)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "tensorboardX is not installed" in ended.stderr
    assert not user.exists() and not list(temporary.glob("gpu_check*"))

    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert list(report)[:2] == ["machine", "job:qlora"]
    assert [part for part, results in report.items() if results["status"] != "passed"] == ["attention:cudnn"]
    for job in (report["job:qlora"], report["job:offload"]):
        assert job["final/: validation loss in transformers"] == pytest.approx(job["validation loss after"], abs=5e-3)
        assert job["first start: peak host memory, GiB"] > 0.1 and job["resumed: tokens/s, median"] > 0
    assert report["step"]["tokens/s"] > 0 < report["torch_step"]["tokens/s"]
    assert report["generate"]["speed over transformers"] > 0
    assert sum(row["%"] for row in report["profile"]["slowest kernels"]) == pytest.approx(100)
    assert "| 128 x 64, 32 tokens, fused, ms |" in (tmp_path / "out" / "report.md").read_text()
    log = (tmp_path / "out" / "report.log").read_text()
    assert log.count("-m jtrain.main --config=configs/qwen05b.py") == 2 == log.count("Run the same command to resume.")


def test_missing_packages_are_named_before_anything_runs(tmp_path):
    ended = run(python_without(tmp_path / "venv", "ml_collections", "optax", "zstandard"), tmp_path)
    assert ended.returncode == 2 and "Missing packages: ml-collections optax." in ended.stderr
    assert not (tmp_path / "out").exists()


def test_without_a_gpu_it_says_so_and_runs_nothing(tmp_path):
    assert run(sys.executable, tmp_path).returncode == 1
    report = json.loads((tmp_path / "out" / "report.json").read_text())
    assert list(report) == ["machine"] and "JAX sees no GPU" in report["machine"]["error"]


def test_a_zstandard_file_asks_for_the_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "zstandard", None)
    (path := tmp_path / "data.jsonl.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(20))
    with pytest.raises(UserError, match=r"data\.jsonl\.zst .* `pip install zstandard`"):
        list(Reader(path, None))


@pytest.mark.parametrize("only", [["main"], ["kernels"], ["peer"], ["speed"], ["job:qlora"], ["step", "plan"]])
def test_parts_that_use_all_their_time_fill_their_group_and_no_more(script, monkeypatch, only):
    gpu_check, clock = script("gpu_check"), types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(gpu_check, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    for _, seconds in gpu_check.schedule(only, 540):
        assert seconds > 30
        clock.now += seconds
    assert clock.now == pytest.approx(540)


MISBEHAVING_PARTS = """
import os, subprocess, sys, time
import gpu_parts.__main__ as gpu_parts

def machine(setup):
    yield "GPU", os.environ["CUDA_VISIBLE_DEVICES"]

def crashes(setup):
    print("warning: about to crash", *range(100), sep="\\n", file=sys.stderr)
    yield "so far", 1
    os.makedirs(markers := os.environ["JTRAIN_CACHE_DIR"] + "/kernels")
    open(f"{markers}/digest.{os.getpid()}", "w").write("the kernel's traceback\\n")
    os.kill(os.getpid(), 9)

def hangs(setup):
    yield "child", subprocess.Popen(["sh", "-c", "trap '' USR1; exec sleep 600"]).pid
    time.sleep(600)

def raises(setup):
    raise ValueError("a | b")

gpu_parts.MODULES = dict.fromkeys(["machine", "crashes", "hangs", "raises"], "__main__")
sys.exit(gpu_parts.main())
"""


def test_a_part_that_crashes_hangs_or_raises_keeps_its_results_and_log_and_stops_no_other(
    script, tmp_path, monkeypatch
):
    gpu_check = script("gpu_check")
    (parts := tmp_path / "parts.py").write_text(MISBEHAVING_PARTS)
    monkeypatch.setattr(gpu_check, "RUN_PART", [sys.executable, parts])
    monkeypatch.setitem(gpu_check.GROUPS, "main", {"crashes": 3, "hangs": 1, "raises": 4})
    monkeypatch.setattr(sys, "argv", ["", "--only=main", "--minutes=0.7", f"--output={tmp_path}/report.json"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    assert gpu_check.main() == 1

    report, log = json.loads((tmp_path / "report.json").read_text()), (tmp_path / "report.log").read_text()
    assert report["machine"]["GPU"] == "3"
    assert report["crashes"]["so far"] == 1 and "signal 9" in report["crashes"]["error"]
    assert report["crashes"]["warnings"] == ["warning: about to crash"] and "\n".join(map(str, range(100))) in log
    assert "no result within" in report["hangs"]["error"] and "in hangs" in "".join(report["hangs"]["end of the log"])
    assert log.count("the kernel's traceback") == 1
    child = report["hangs"]["child"]
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE
    assert "| error | ValueError: a \\| b |" in (tmp_path / "report.md").read_text()


def test_a_final_folder_that_is_untrained_or_not_the_runs_model_fails(script, tmp_path):
    script("gpu_parts.inputs").write_inputs(tmp_path, small=True)
    base, final = tmp_path / "model", shutil.copytree(tmp_path / "model", tmp_path / "final")
    (final / "jtrain.json").write_text('{"step": 5}')

    def require_failure(step, message):
        with pytest.raises(script("gpu_parts.part").Failed, match=message):
            list(script("gpu_parts.final").check_final(final, base, tmp_path / "val.jsonl", step, val_loss=4.0))

    require_failure(6, "is of step 5")
    require_failure(5, "has not trained")
    tensors = TensorFiles(base)
    write_file(final / "model.safetensors", {name: -tensors.read(name) for name in tensors.entries})
    require_failure(5, "transformers gives final/ a loss of 6")


def test_a_model_from_the_hub_takes_the_place_of_random_weights(script, tmp_path):
    inputs, name = script("gpu_parts.inputs"), "HuggingFaceTB/SmolLM2-135M-Instruct"
    inputs.link_hub_model(tmp_path, name)
    inputs.write_inputs(tmp_path, small=True)
    assert (tmp_path / "origin.txt").read_text() == name and (tmp_path / "train.jsonl").exists()
    assert TensorFiles(tmp_path / "model").read("model.norm.weight").shape == (576,)


def test_a_gpus_trace_is_summed_by_kernel(script):
    """The planes and lines are named as XLA's CUPTI collector names them."""

    def line(name, *events):
        fields = "events {{ metadata_id: {} offset_ps: {}000000000 duration_ps: {}000000000 }}"
        return f'lines {{ name: "{name}" {" ".join(fields.format(*event) for event in events)} }}'

    kernels = {1: "gemm", 2: "loop_add_fusion_1", 3: "loop_add_fusion_2", 4: "MemcpyH2D"}
    names = " ".join(f'event_metadata {{ key: {n} value {{ id: {n} name: "{name}" }} }}' for n, name in kernels.items())
    compute = line("Stream #13(Compute)", (1, 1, 4), (2, 5, 1), (3, 8, 2), (1, 10, 3))
    others = line("Stream #14(MemcpyH2D)", (4, 2, 1)) + line("CUPTI overhead", (1, 1, 50))
    trace = jax.profiler.ProfileData.from_text_proto(
        f'planes {{ name: "/device:GPU:0" {compute} {others} {names} }}'
        f'planes {{ name: "/host:CPU" {line("python", (1, 1, 90))} {names} }}'
    )
    gpu_trace = script("gpu_parts.trace")
    results = dict(gpu_trace.summarise(gpu_trace.read_launches(trace, on_gpu=True)))
    labels = "kernels' sum, ms", "first kernel to last, ms", "of which idle, ms"
    assert [results[label] for label in labels] == [11, 12, 2]
    families = [(row["kernel"], row["launches"], row["ms"]) for row in results["the same without XLA's numbers"]]
    assert families == [("gemm", 2, 7), ("loop_add_fusion", 2, 3), ("MemcpyH2D", 1, 1)]
