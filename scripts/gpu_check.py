"""Checks and measures jtrain on a real GPU. It needs no network, and jtrain need not be installed.

The groups run in this order, each within nine minutes:

  main       Qwen2.5-0.5B trains, saves, goes on, is stopped, resumes and exports: in full, as QLoRA and with offload
  kernels    each backend's check and speed, the GPU's matmul, memory and launch rates, and the memory options
  peer       the same attention and step in PyTorch
  speed      the tuned step, its profile by kernel, and what `plan` says of it
  sampling   64 sequences from Qwen2.5-1.5B, by transformers' `generate` and by jtrain's sampler
  objectives a few steps of DPO and of GRPO on that model
  families   windows, heads of 256, the delta rule and the grouped matmul; then a hybrid trains and answers

The main job has the Hub's weights if they come within a minute, and random ones otherwise.

Each part is a process with a time limit, so one that fails or hangs stops no other. Beside the JSON output go a
report to paste (.md) and all that was printed (.log). Runs and caches go to a temporary folder: it needs 20 GB, and
TMPDIR says where. The GPU is the first of CUDA_VISIBLE_DEVICES.
"""

import argparse
import contextlib
import importlib.metadata
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gpu_parts.part import ROOT, read_results, results_file
from gpu_parts.report import document, section, summary

RUN_PART = [sys.executable, "-m", "gpu_parts"]
# Each part's weight in its group's time. What a part does not use goes to those after it.
GROUPS = {
    "main": {"job:full": 9, "job:qlora": 7, "job:offload": 5},
    "kernels": {
        "attention:pallas": 3,
        "attention:mosaic": 5,
        "attention:cudnn": 2,
        "attention:xla": 2,
        "nf4": 4,
        "rates": 2,
        "savings": 4,
    },
    "fusions": {"fused:swiglu": 3, "fused:cross_entropy": 2, "fused:norm": 1},
    "peer": {"torch_attention": 1, "torch_step": 5},
    "speed": {"step": 10, "profile": 6, "plan": 4},
    "sampling": {"torch_generate": 1, "generate": 3},
    "objectives": {"objective:dpo": 1, "objective:grpo": 1},
    "families": {"wide_attention": 2, "delta_rule": 2, "experts:pallas": 3, "experts:xla": 2, "family": 9},
}
OPTIONAL = {
    "torch": "the peer is skipped, and final/ is not loaded in transformers",
    "transformers": "the peer's step is skipped, and final/ is not loaded in it",
    "peft": "QLoRA's final/ is not loaded in transformers",
    "tensorboardX": "the main job writes no TensorBoard curves",
}
_UNUSED = ("pyarrow", "zstandard")  # for kinds of data file that no part reads
_MACHINE_SHARE = 0.2  # of the first group's time, at most
_STOPPING_SECONDS = 5  # kept back from each limit, to stop the part and delete its files
_TAIL_LINES = 40


@dataclass(frozen=True)
class Runner:
    small: bool
    scratch: Path
    log: Path

    def run(self, part: str, seconds: float) -> dict[str, Any]:
        """The part's status and results."""
        started, folder = time.monotonic(), self.scratch / "part"
        folder.mkdir()
        earlier_markers = self._kernel_markers()
        command = [*RUN_PART, part, str(self.scratch), str(folder)]
        if self.small:
            command.append("--small")
        with self.log.open("ab", buffering=0) as log:
            log.write(f"\n===== {part} =====\n".encode())
            beginning = log.tell()
            streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            process = subprocess.Popen(command, env=self.environment(), start_new_session=True, **streams)
            error = _wait(process, max(seconds - _STOPPING_SECONDS, 0))
            for marker in self._kernel_markers() - earlier_markers:
                log.write(marker.read_bytes())
        shutil.rmtree(folder)

        results = read_results(results_file(self.scratch, part))
        printed = self.log.read_bytes()[beginning:].decode(errors="replace").splitlines()
        if warnings := [line for line in printed if line.lower().startswith("warning:")]:
            results["warnings"] = list(dict.fromkeys(warnings))
        status = "skipped" if "skipped" in results else "passed"
        if error:
            status = "failed"
            results |= {"error": results.get("error", error), "end of the log": printed[-_TAIL_LINES:]}
        return {"status": status, "seconds": time.monotonic() - started} | results

    def environment(self) -> dict[str, str]:
        caches = ("JTRAIN_CACHE_DIR", "JTRAIN_HOME", "XDG_CACHE_HOME", "HF_HOME", "CUDA_CACHE_PATH")
        caches += ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        environment = os.environ | {name: str(self.scratch / name) for name in caches}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)  # jtrain then keeps compiled code in its own cache
        environment |= {
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(ROOT), str(ROOT / "scripts"), os.environ.get("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            "PYTHONFAULTHANDLER": "1",
            "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0],
        }
        if self.small:
            environment["JAX_PLATFORMS"] = "cpu"
        return environment

    def _kernel_markers(self) -> set[Path]:
        """A kernel that hangs or crashes in its check leaves its traceback in one of these, not on stderr."""
        return {path for path in self.scratch.glob("JTRAIN_CACHE_DIR/kernels/*") if path.suffix[1:].isdecimal()}


def _wait(process: subprocess.Popen, seconds: float) -> str | None:
    """What went wrong, if anything did. Nothing that the process started outlives this call."""
    try:
        status = process.wait(seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGUSR1)  # each Python process prints where it is
        time.sleep(0.5)
        return f"no result within {seconds:.0f} s. It gets more alone (--only), or with --minutes"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    if status < 0:
        return f"ended by signal {-status} ({signal.strsignal(-status)})"
    return f"exit status {status}" if status else None


def schedule(only: Sequence[str], seconds: float) -> Iterator[tuple[str, float]]:
    """Each part with its limit, taken from what is left of its group's `seconds` when it is about to start."""
    deadline = time.monotonic() + seconds
    yield "machine", _MACHINE_SHARE * seconds
    for group, parts in GROUPS.items():
        weights = {part: weight for part, weight in parts.items() if group in only or part in only}
        weight_left = sum(weights.values())
        for part, weight in weights.items():
            yield part, (deadline - time.monotonic()) * weight / weight_left
            weight_left -= weight
        if weights:
            deadline = time.monotonic() + seconds


def package_versions() -> dict[str, str | None]:
    """Of all that the parts can use. None for one that is missing."""
    requirements = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    names = [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements]
    versions: dict[str, str | None] = {}
    for name in [*(name for name in names if name not in _UNUSED), "jaxlib", *OPTIONAL]:
        try:
            versions[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = None
    return versions


def parse_arguments() -> argparse.Namespace:
    names = [*GROUPS, *(part for parts in GROUPS.values() for part in parts)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--small", action="store_true", help="tiny sizes on the CPU, to test this script")
    parser.add_argument(
        "--only", nargs="+", choices=names, default=list(GROUPS), metavar="NAME", help="groups or parts: %(choices)s"
    )
    parser.add_argument("--output", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="for each group; raise it on a slow machine")
    arguments = parser.parse_args()
    if not 0 < arguments.minutes < float("inf"):
        parser.error("--minutes must be a number above 0.")
    if arguments.output.suffix in (".md", ".log") or arguments.output.is_dir():
        parser.error("--output names the JSON file, as in out/gpu_check.json. The .md and the .log go beside it.")
    return arguments


def main() -> int:
    arguments, versions = parse_arguments(), package_versions()
    missing = [name for name, version in versions.items() if version is None]
    for name in missing:
        if name in OPTIONAL:
            print(f"{name} is not installed, so {OPTIONAL[name]}.", file=sys.stderr)
    if needed := " ".join(name for name in missing if name not in OPTIONAL):
        print(f"Missing packages: {needed}. Run `{sys.executable} -m pip install {needed}`.", file=sys.stderr)
        return 2

    output, report = arguments.output, {}
    markdown, log = output.with_suffix(".md"), output.with_suffix(".log")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        log.write_text("")
    except OSError as error:
        print(f"Cannot write {log}: {error.strerror}. Choose another --output.", file=sys.stderr)
        return 2

    needs_jax_gpu = not set(arguments.only) <= {"peer", *GROUPS["peer"]}
    with tempfile.TemporaryDirectory(prefix="gpu_check-") as scratch:
        runner = Runner(arguments.small, Path(scratch), log)
        for part, seconds in schedule(arguments.only, 60 * arguments.minutes):
            print(f"{part}: running, for {seconds:.0f} s at most", file=sys.stderr, flush=True)
            report[part] = runner.run(part, seconds)
            print(section(part, report[part]), flush=True)
            output.write_text(json.dumps(report, indent=2) + "\n")
            markdown.write_text(document(report, sys.argv[1:], versions), encoding="utf-8")
            if report["machine"]["status"] == "failed" and needs_jax_gpu:
                break
    print(f"{summary(report)}\nThe report to paste is {markdown}, and the whole log is {log}.")
    return int(any(results["status"] == "failed" for results in report.values()))


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C does, these stop the running part and clear up
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        print("Stopped. The report has the parts that ended.", file=sys.stderr)
        sys.exit(130)
