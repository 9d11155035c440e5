"""The part of `gpu_check.py` that checks and times the sampler. `torch_generate` does the same work in transformers."""

import time

import jtrain
from gpu_parts.part import Results, Setup, generation_work, require
from jtrain.config.keys import to_settings
from jtrain.jobs.answers import Loaded
from jtrain.jobs.model import untrained_model
from jtrain.parameters import size_in_bytes
from jtrain.sampling.choice import Choice
from jtrain.sampling.scheduler import Request


def generate(setup: Setup) -> Results:
    sizes, prompts, new_tokens = generation_work(setup.small)
    config = jtrain.default_config()
    config.model.init, config.data.tokenizer = "random", "jtrain:bytes"
    config.model.architecture.update({name.replace("key_value", "kv"): size for name, size in sizes.items()})
    jtrain.start(config)
    loaded = Loaded(untrained_model(to_settings(config)))

    def seconds(count: int, tokens: int, choice: Choice) -> float:
        requests = [Request(prompt, tokens, seed=(number,)) for number, prompt in enumerate(prompts[:count])]
        weights, started = loaded.weights, time.perf_counter()
        completions = list(loaded.answerer.sampler.generate(weights, requests, choice))
        require(sum(len(each.ids) for each in completions) == count * tokens, "Some tokens are missing.")
        return time.perf_counter() - started

    greedy, count = Choice(), len(prompts)
    yield "work", f"{count} prompts of {len(prompts[0])} tokens, {new_tokens} new tokens each"
    yield "first call, with checks and compiling, s", seconds(count, new_tokens, greedy)
    whole, half = seconds(count, new_tokens, greedy), seconds(count, new_tokens // 2, greedy)
    yield "tokens/s", count * new_tokens / whole
    theirs = setup.results_of("torch_generate").get("tokens/s")
    if theirs:
        yield "speed over transformers", count * new_tokens / whole / theirs
    step = (whole - half) / (new_tokens - new_tokens // 2)
    yield "decode step, ms", 1e3 * step
    yield "weights read, GB/s", size_in_bytes(loaded.weights) / step / 1e9
    for name, work in {"one sequence": (1, greedy), "with top-p 0.9": (count, Choice.of(1.0, 0.9))}.items():
        yield f"{name}, tokens/s", work[0] * new_tokens / min(seconds(work[0], new_tokens, work[1]) for _ in range(2))
