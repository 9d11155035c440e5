import ast
import subprocess
import sys
import traceback
from pathlib import Path

from support import ROOT, flags

from jtrain.jobs.language import LanguageJob
from jtrain.main import main
from jtrain.models.decoder import Decoder

PACKAGE = ROOT / "jtrain"
# Lowest first. Each may import only those before it.
LAYERS = [
    *("errors", "messages", "files", "download", "events", "stored", "parameters"),
    *("config", "tracking", "kernels", "data", "parallel", "models", "objectives", "sampling", "hf", "run", "memory"),
    *("train", "jobs", "api", "commands", "cli", "main", "__init__"),
]


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_downward_and_never_to_torch():
    for path in PACKAGE.rglob("*.py"):
        level = LAYERS.index(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
        for package, *inside in (name.split(".") for name in imported_names(path)):
            assert package not in ("torch", "transformers", "peft"), path
            if package == "jtrain" and inside:
                assert LAYERS.index(inside[0]) <= level, f"{path} imports {'.'.join(inside)}"


def test_each_package_has_its_folder_of_tests():
    packages = {path.parent.name for path in PACKAGE.glob("*/__init__.py")}
    assert packages <= {path.parent.name for path in (ROOT / "tests").glob("*/test_*.py")}


def test_few_files_lie_between_the_train_command_and_the_decoder(make_config, monkeypatch):
    """Those on the stack when the step is traced, and when it is run."""
    files = set()

    def noting_stack(function):
        def noted(*arguments):
            files.update(Path(frame.filename) for frame in traceback.extract_stack())
            files.add(Path(function.__code__.co_filename))
            return function(*arguments)

        return noted

    monkeypatch.setattr(Decoder, "__call__", noting_stack(Decoder.__call__))
    for name in ("start_step", "_run_step"):
        monkeypatch.setattr(LanguageJob, name, noting_stack(getattr(LanguageJob, name)))
    assert main(["train", *flags(make_config())]) == 0
    own = {str(path.relative_to(PACKAGE)) for path in files if path.is_relative_to(PACKAGE)}
    assert {"main.py", "train/trainer.py", "train/step.py", "models/decoder.py"} <= own and len(own) <= 9, own


def test_importing_starts_no_backend():
    program = (
        "import sys, jtrain.main; assert 'jax' not in sys.modules;"
        "jtrain.fit; from jax._src import xla_bridge; assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
