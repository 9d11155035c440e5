"""What release 0.1.0 (b8493fd) promised. Anything may be added; nothing here may go, or be called in another way."""

import functools
import inspect
import re

import numpy as np
import pytest
from flax import nnx

import jtrain
from jtrain.main import main

NAMES = ["Action", "Task", "TrainingError", "UserError", "build", "default_config", "fit", "load_config", "start"]
ACTIONS = {"EVALUATE": 1, "SAVE": 2, "STOP": 4, "ROLL_BACK": 8}
SIGNATURES = {
    "default_config": lambda: ...,
    "load_config": lambda path: ...,
    "start": lambda config: ...,
    "fit": lambda config, *, task=None, transform=None, hooks=(), trackers=(): ...,
    "build": lambda config, *, task=None, transform=None, hooks=(), trackers=(): ...,
    "Task": lambda *, model, loss, train, val=None, evaluate=None, augment=None, optimizer=None: ...,
    "Task.load": lambda self, folder: ...,
}
REPORT = "step total_steps epoch loss lr grad_norm tokens targets tok_s mfu elapsed_s skipped scalars"
EVALUATION = "loss targets perplexity scalars"
RESULT = "status step final_loss initial_val_loss val_loss tokens elapsed_s output_dir signal facts weights"

DEFAULTS = {
    "model": {"path": None, "revision": None, "init": "pretrained", "config": None, "mode": "transformer"},
    "model.architecture": {
        **{"hidden_size": None, "num_hidden_layers": None, "num_attention_heads": None, "num_kv_heads": None},
        **{"head_dim": None, "intermediate_size": None, "vocab_size": None, "max_position_embeddings": None},
        **{"rms_norm_eps": None, "rope_theta": None, "use_bias": None, "tie_word_embeddings": None},
    },
    "data": {
        **{"train": None, "val": None, "val_fraction": 0.0, "mixture": (), "tokenizer": None, "chat_template": None},
        **{"add_tokens": (), "input_column": None, "output_column": None, "encoding": None},
        **{"skip_bad_records": False, "batch_size": 8, "seq_len": 1024, "packing": True},
    },
    "optimizer": {
        **{"name": "adamw", "lr": 2e-5, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8},
        **{"weight_decay": 0.0, "momentum": 0.0},
    },
    "training": {
        **{"output_dir": "runs/default", "epochs": None, "max_steps": None, "warmup_steps": None},
        **{"lr_scheduler": "cosine", "grad_clip": 1.0, "gradient_accumulation": 1, "mixed_precision": "auto"},
        **{"z_loss": 0.0, "seed": 0, "shuffle": True, "deterministic": False, "log_interval": 1},
        **{"save_interval": 500, "save_minutes": 30.0, "max_checkpoints": 2, "keep_interval": 0, "eval_interval": 0},
        **{"patience": 0, "profile_interval": 0, "allow_changed_inputs": False, "curriculum": ()},
    },
    "training.distributed": {"world_size": None, "rank": None, "local_rank": None, "coordinator_addr": None},
    "lora": {
        **{"rank": 0, "alpha": None, "target_modules": ("all_linear",), "use_rslora": False, "dropout": 0.0},
        **{"lora_plus_ratio": 1.0, "quantize_base": False, "double_quantize": False, "adapter": None},
    },
    "sharding": {"zero_stage": 0, "within_host": False},
    "memory": {"remat": "auto", "offload": "auto", "state_dtype": "fp32"},
    "kernels": {"attention": "auto", "nf4": "auto"},
    "guards": {"max_non_finite": 10, "zclip_z": 2.0, "outlier_z": 10.0, "spike_factor": 3.0, "max_rollbacks": 3},
    "tracking": {
        **{"experiment": "default", "tensorboard": True, "wandb_project": None},
        **{"sample_prompts": (), "sample_tokens": 64},
    },
}
CHOICES = {
    "model.init": "pretrained random",
    "model.mode": "transformer tabular",
    "optimizer.name": "adamw adam lamb sgd rmsprop adagrad",
    "training.lr_scheduler": "cosine linear constant wsd",
    "training.mixed_precision": "auto fp32 bf16 fp16 fp8",
    "sharding.zero_stage": "0 1 2 3",
    "memory.remat": "auto none selective full",
    "memory.offload": "auto none activations optimizer all",
    "memory.state_dtype": "fp32 bf16",
    "kernels.attention": "auto xla pallas mosaic cudnn",
    "kernels.nf4": "auto xla pallas",
}
ALIASES = {
    "model.architecture.num_layers": "model.architecture.num_hidden_layers",
    "model.architecture.num_heads": "model.architecture.num_attention_heads",
    "model.architecture.num_key_value_heads": "model.architecture.num_kv_heads",
    "model.architecture.max_seq_length": "model.architecture.max_position_embeddings",
    "data.max_length": "data.seq_len",
}

# For each command, the least that it takes, and then what may follow that. `a|b` stands for each of the choices.
COMMANDS = {
    "train": ("", ["--config FILE"]),
    "eval": ("", ["RUN_DIR", "--config FILE", "--json"]),
    "generate": (
        "MODEL --prompt TEXT",
        ["--system TEXT", "--raw", "--max-new-tokens 5", "--temperature 0.5", "--top-p 0.5", "--seed 1"],
    ),
    "export": (
        "RUN_DIR OUT_DIR",
        [
            *("--format hf|gguf", "--merge", "--best", "--dtype float32|bfloat16|float16|f16|q8_0"),
            *("--original-base", "--val-rows 5"),
        ],
    ),
    "prepare": ("", ["--config FILE", "--examples 5", "--json"]),
    "plan": (
        "",
        ["--config FILE", "--gpu t4|l4|a100|a100-80gb|rtx4090|h100|h200|b200", "--devices 2", "--hosts 2", "--json"],
    ),
    "bench": ("", ["--config FILE", "--steps 5", "--tokens 1e9", "--json"]),
    "monitor": ("RUN_DIR", ["--once"]),
    "runs": ("", ["list", "show RUN", "compare RUN RUN", "--experiment NAME", "--json"]),
    "report": ("RUN_DIR", ["RUN_DIR", "--output FILE", "-o FILE"]),
    "doctor": ("", ["--json"]),
}


def lookup(root, dotted):
    return functools.reduce(getattr, dotted.split("."), root)


def assert_takes_the_same_calls(function, released):
    now, then = (inspect.signature(each).parameters for each in (function, released))
    for place, (name, old) in enumerate(then.items()):
        assert old.default is old.empty or now[name].default == old.default, name
        assert now[name].kind in (old.kind, old.POSITIONAL_OR_KEYWORD), name
        assert old.kind is not old.POSITIONAL_OR_KEYWORD or list(now).index(name) == place, name
    for new in (now[name] for name in now.keys() - then.keys()):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), new.name


def assert_parses(arguments, capsys):
    """One unknown flag keeps the command from running, and must be all that the parser objects to."""
    with pytest.raises(SystemExit):
        main([*arguments, "--unknown"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --unknown\n"), arguments


def test_names():
    assert set(NAMES) <= set(jtrain.__all__) and all(hasattr(jtrain, name) for name in NAMES)
    assert issubclass(jtrain.UserError, ValueError) and issubclass(jtrain.TrainingError, RuntimeError)
    assert {name: jtrain.Action[name].value for name in ACTIONS} == ACTIONS


@pytest.mark.parametrize("name", SIGNATURES)
def test_signatures(name):
    assert_takes_the_same_calls(lookup(jtrain, name), SIGNATURES[name])


def test_what_a_trainer_hands_to_its_caller_hooks_and_trackers(tmp_path):
    class Tracker:
        def record(self, event):
            events.append(event)

        def close(self):
            events.append({"type": "closed"})

    def hook(event):
        if event["type"] == "step":
            return {"from_hook": 1} if event["step"] == 1 else jtrain.Action.SAVE | jtrain.Action.STOP
        return None

    events, config, examples = [], jtrain.default_config(), {"x": np.ones((64, 2))}
    config.training.output_dir, config.tracking.tensorboard = str(tmp_path), False
    model = nnx.Linear(2, 1, rngs=nnx.Rngs(0))
    task = jtrain.Task(model=model, loss=lambda model, batch: model(batch["x"]).mean(), train=examples, val=examples)
    with jtrain.build(config, task=task, hooks=[hook], trackers=[Tracker()]) as trainer:
        report = next(trainer.steps())
        assert trainer.result is None
        trainer.log(from_caller=2)
        evaluation = trainer.evaluate()
        trainer.save()
        assert [later.step for later in trainer.steps()] == [2]
    trainer.close()

    for value, names in ((report, REPORT), (evaluation, EVALUATION), (trainer.result, RESULT)):
        assert [name for name in names.split() if not hasattr(value, name)] == []
    assert trainer.result.status == "complete"
    loaded = task.load(trainer.result.output_dir / "final")
    np.testing.assert_array_equal(loaded.kernel[...], trainer.result.weights["kernel"])
    kinds = [event["type"] for event in events]
    assert {"config", "step", "epoch_start", "epoch_end", "eval", "checkpoint", "early_stop", "complete"} <= set(kinds)
    assert set(REPORT.split()) <= events[kinds.index("step")].keys() and kinds[-1] == "closed"
    assert [event["scalars"] for event in events if event["type"] == "scalars"] == [
        {"from_hook": 1},
        {"from_caller": 2},
    ]


@pytest.mark.parametrize("section", DEFAULTS)
def test_config_keys_and_their_defaults(section):
    values = lookup(jtrain.default_config(), section)
    assert {key: values[key] for key in DEFAULTS[section]} == DEFAULTS[section]


def test_config_choices(capsys):
    flags = [f"--config.{key}={choice}" for key, choices in CHOICES.items() for choice in choices.split()]
    assert_parses(flags, capsys)  # with no command, which means `train`


@pytest.mark.parametrize("alias", ALIASES)
def test_config_aliases(alias, tmp_path):
    (tmp_path / "config.yaml").write_text(f"{alias}: 6")
    assert lookup(jtrain.load_config(tmp_path / "config.yaml"), ALIASES[alias]) == 6


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_their_flags(command, capsys):
    least, options = COMMANDS[command]
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    listed = re.findall(r"--?[a-z][a-z-]*", capsys.readouterr().out)
    assert {word for word in " ".join([least, *options]).split() if word.startswith("-")} <= set(listed)

    assert_parses([command, *least.split()], capsys)
    for option in options:
        *words, last = option.split()
        for choice in last.split("|"):
            assert_parses([command, *least.split(), *words, choice], capsys)


def test_the_version_flag(capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        main(["--version"])
    assert capsys.readouterr().out == f"jtrain {jtrain.__version__}\n"
