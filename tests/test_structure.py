import ast
import subprocess
import sys

from support import ROOT

# Lowest first. A module may import from its own layer and those below it.
LAYERS = [
    {"errors", "events", "messages", "files", "decoding", "download", "paths"},
    {"kernels", "config", "executable"},
    {"nn", "data", "parallel", "optim", "trackers"},
    {"models", "hooks"},
    {"train", "hf", "serving"},
    {"custom", "views"},
    {"assemble"},
    {"cli"},
    {"main", "__init__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_imports_point_downward_and_never_to_torch():
    for path in (ROOT / "jtrain").rglob("*.py"):
        level = LEVELS[path.relative_to(ROOT / "jtrain").parts[0].removesuffix(".py")]
        for package, *inside in (name.split(".") for name in imported_names(path)):
            assert package not in ("torch", "transformers", "peft"), path
            if package == "jtrain" and inside:
                assert LEVELS[inside[0]] <= level, f"{path} imports {'.'.join(inside)}"


def test_importing_starts_no_backend():
    program = (
        "import sys, jtrain.main; assert 'jax' not in sys.modules;"
        "jtrain.fit; from jax._src import xla_bridge; assert not xla_bridge.backends_are_initialized()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
