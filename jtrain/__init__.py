"""A JAX trainer for Qwen2-family language models.

The names in `__all__` are the whole public API. Every submodule is private and may change in any release.
"""

import importlib
from typing import TYPE_CHECKING, Any

from jtrain.config.loading import default_config, load_config
from jtrain.errors import TrainingError, UserError
from jtrain.events import Action

if TYPE_CHECKING:
    from jtrain.api import build, fit, start
    from jtrain.commands.python import load, plan, prepare
    from jtrain.jobs.task import Task

__version__ = "0.1.0"
__all__ = [
    "Action",
    "Task",
    "TrainingError",
    "UserError",
    "build",
    "default_config",
    "fit",
    "load",
    "load_config",
    "plan",
    "prepare",
    "start",
]


def __getattr__(name: str) -> Any:
    # Importing JAX takes seconds, which a config file or `--help` should not pay.
    if name in ("build", "fit", "start"):
        return getattr(importlib.import_module("jtrain.api"), name)
    if name in ("load", "plan", "prepare"):
        return getattr(importlib.import_module("jtrain.commands.python"), name)
    if name == "Task":
        return importlib.import_module("jtrain.jobs.task").Task
    raise AttributeError(f"module 'jtrain' has no attribute {name!r}")
