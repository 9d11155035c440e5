"""The notebooks in a real kernel, with small settings."""

import importlib.metadata
import json
import re

import nbclient
import nbformat
import pytest
import support

import jtrain

NOTEBOOKS = support.ROOT / "notebooks"
# Does what the stop button does, once, after step 2.
INTERRUPT = """
import functools, os, signal
def press_stop(event):
    if event["type"] == "step" and event["step"] == 2:
        os.kill(os.getpid(), signal.SIGINT)
jtrain.fit = functools.partial(jtrain.fit, hooks=[press_stop])
"""


def read(name):
    return nbformat.read(NOTEBOOKS / f"{name}.ipynb", as_version=4)


def index_of(notebook, tag):
    return next(index for index, cell in enumerate(notebook.cells) if tag in cell.metadata.get("tags", ()))


def execute(notebook, folder, **parameters):
    """Returns the outputs, and the text that was printed."""
    values = "\n".join(
        f"{name} = {value!r}" for name, value in (parameters | {"REPOSITORY": str(support.ROOT)}).items()
    )
    notebook.cells.insert(index_of(notebook, "parameters") + 1, nbformat.v4.new_code_cell(values))
    jax_before = importlib.metadata.version("jax")
    nbclient.NotebookClient(notebook, timeout=600, resources={"metadata": {"path": str(folder)}}).execute()
    assert importlib.metadata.version("jax") == jax_before
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    return outputs, "".join(output.get("text", "") for output in outputs)


@pytest.mark.parametrize("path", sorted(NOTEBOOKS.glob("*.ipynb")), ids=lambda path: path.stem)
def test_stored_without_outputs_and_on_the_public_api(path):
    nbformat.validate(notebook := read(path.stem))
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in code)
    names = set(re.findall(r"\bjtrain\.(\w+)", "".join(cell.source for cell in code)))
    assert names <= set(jtrain.__all__) and not any("subprocess" in cell.source for cell in code)


def test_qlora_is_interrupted_resumes_in_a_second_trainer_and_exports(base, tmp_path):
    data = support.write_jsonl(tmp_path / "my chats.jsonl", [support.chat(f"{n}?", f"It is {n}.") for n in range(80)])
    notebook = read("qlora")
    train = index_of(notebook, "train")
    notebook.cells[train:train] = map(nbformat.v4.new_code_cell, (INTERRUPT, notebook.cells[train].source))
    outputs, text = execute(notebook, tmp_path, MODEL=str(base), DATA=str(data), LENGTH=256, EPOCHS=1, ANSWER_TOKENS=8)
    assert "The run is interrupted, at step 2." in text and "Resumed from step 2." in text
    last = int(re.search(r"The run is complete, at step (\d+)", text)[1])
    assert "At step 0: " in text and f"At step {last}: " in text and "tok/s" not in text
    assert "⟦It is " in text and re.search(r"exact_match: [\d.]+ before, [\d.]+ after", text)
    assert "> How do I reverse a list?" in text
    shown = [output["data"] for output in outputs if "data" in output]
    assert sum("image/png" in data for data in shown) == 2
    bars = [data["text/html"] for data in shown if "text/html" in data]
    assert len(bars) == 2 and f'<progress value="{last}" max="{last}">' in bars[1]
    assert (tmp_path / f"runs/my-model-gguf-step-{last}/model.gguf").is_file()


def test_from_scratch(tmp_path):
    _, text = execute(read("from_scratch"), tmp_path, HIDDEN_SIZE=64, LAYERS=1, BATCH_SIZE=2, STEPS=20)
    before, after = map(float, re.search(r"([\d.]+) before, ([\d.]+) after", text).groups())
    assert after < before - 1 and "final/model.safetensors" in text


def test_many_gpus(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(support.QWEN2))
    _, text = execute(read("many_gpus"), tmp_path, MODEL=str(tmp_path), STAGES=[0, 3])
    (loss, memory), (sharded_loss, sharded_memory) = re.findall(r"loss ([\d.]+), ([\d.]+) MiB", text)
    assert float(sharded_loss) == pytest.approx(float(loss), abs=2e-4) and float(sharded_memory) < float(memory)
    assert "all-gather" in text and text.count("tokens/s") == 2


@pytest.mark.parametrize(("method", "figure"), [("dpo", "rewards/accuracies"), ("grpo", "reward")])
def test_sft_goes_on_to_dpo_or_grpo(method, figure, base, tmp_path):
    sizes = {"LENGTH": 1024, "ANSWER_TOKENS": 8, "STEPS": 2}
    outputs, text = execute(read("dpo_grpo"), tmp_path, MODEL=str(base), METHOD=method, **sizes)
    assert "The run is complete, at step 2." in text and f"Held out, {figure} went from" in text
    assert f"After {method.upper()}: " in text and any("image/png" in output.get("data", ()) for output in outputs)
    assert (tmp_path / f"runs/my-model-{method}-merged-step-2/model.safetensors").is_file()
