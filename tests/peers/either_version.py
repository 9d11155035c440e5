"""What `test_exports.py` asks of transformers 4 and of 5. It imports no jtrain, which needs a newer huggingface_hub.

As a program, it makes the calls that are pickled in a file, and puts their results in that file.
"""

import contextlib
import pickle
import re
import sys
from pathlib import Path

import torch
import transformers


def save_base(folder, config, tokenizer_class, tokenizer_options):
    """`folder` already has a `tokenizer.json` and its config, which are loaded and saved again."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(float("norm" in name), 0.1)
    model.save_pretrained(folder)
    getattr(transformers, tokenizer_class).from_pretrained(folder, **tokenizer_options).save_pretrained(folder)
    return transformers.__version__


def use_export(folder, conversations, text, ids):
    """Loads it with the code in its model card. It answers the first conversation."""
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    with contextlib.chdir(folder):
        exec(code, names)
    model, tokenizer = names["model"], names["tokenizer"]
    prompts = [
        tokenizer.apply_chat_template(
            messages, tools, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
        for messages, tools in conversations
    ]
    with torch.no_grad():  # outside training, bitsandbytes computes in bf16 on some processors
        logits = model.train()(torch.tensor([ids])).logits[0].numpy()
    answer = model.eval().generate(**prompts[0], max_new_tokens=20)[0, prompts[0]["input_ids"].shape[1] :]
    return {
        "version": transformers.__version__,
        "prompts": [prompt["input_ids"][0].tolist() for prompt in prompts],
        "text": tokenizer(text)["input_ids"],
        "logits": logits,
        "answer": tokenizer.decode(answer),
    }


def read_tokenizer(folder, text):
    """The ids of the text, and what the chat template writes."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer(text)["input_ids"], tokenizer.apply_chat_template([{"role": "user"}], tokenize=False)


def call_each(calls):
    """An error is returned, so that it fails only the test that it belongs to."""
    results = []
    for name, *arguments in calls:
        try:
            results.append(globals()[name](*arguments))
        except Exception as error:
            results.append(RuntimeError(f"transformers {transformers.__version__}: {error!r}"))
    return results


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.write_bytes(pickle.dumps(call_each(pickle.loads(file.read_bytes()))))
