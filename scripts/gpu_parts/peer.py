"""The parts of `gpu_check.py` that do the same work in PyTorch."""

import functools
import importlib.util
import statistics
import time

from gpu_parts.part import GIB, Results, Setup, Skipped, attention_sizes, generation_work, model_sizes, step_shape
from jtrain.kernels.dispatch import least_seconds

_TIMED_STEPS = 3


def torch_attention(setup: Setup) -> Results:
    device = _device(setup, "torch")
    import torch

    dtype = torch.bfloat16 if setup.small or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16

    def run(*qkv: torch.Tensor) -> None:
        out = torch.nn.functional.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)
        torch.autograd.grad(out, qkv, out)
        getattr(torch, device).synchronize()

    for name, (sequences, length, heads, kv_heads, size) in attention_sizes(setup.small).items():
        shapes = [(sequences, length, count, size) for count in (heads, kv_heads, kv_heads)]
        qkv = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True).transpose(1, 2) for shape in shapes]
        yield f"{name} forward and backward, ms", 1e3 * least_seconds(functools.partial(run, *qkv))


def torch_step(setup: Setup) -> Results:
    """transformers under `torch.compile`, on the tokens of the part `step`."""
    device = _device(setup, "torch", "transformers")
    import torch
    import transformers
    from peer import make_step, random_records

    if not (setup.small or torch.cuda.is_bf16_supported(including_emulation=False)):
        raise Skipped("needs a GPU with bf16")
    gpu_gib = 0 if setup.small else torch.cuda.get_device_properties(0).total_memory / GIB
    count, batch_size, length = step_shape(setup.small, gpu_gib)
    count, batch_size = 2 * count, batch_size // 2  # it holds all logits
    yield "step", f"{count} x {batch_size} x {length} tokens"
    model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(**model_sizes(setup.small))).to(device)
    run = make_step(torch.compile(model, backend="eager" if setup.small else "inductor"), in_bf16=True)
    records = random_records(count * batch_size, length, 256)
    micro_batches = [records[first : first + batch_size] for first in range(0, len(records), batch_size)]
    started = time.perf_counter()
    run(micro_batches[:2])
    yield "compile, s", time.perf_counter() - started
    seconds = []
    for _ in range(_TIMED_STEPS):
        started = time.perf_counter()
        run(micro_batches)
        seconds.append(time.perf_counter() - started)
        yield "tokens/s", len(records) * length / statistics.median(seconds)
    if not setup.small:
        yield "peak GiB", torch.cuda.max_memory_allocated() / GIB


def torch_generate(setup: Setup) -> Results:
    """transformers' `generate`, greedy, on the work of the part `generate`."""
    device = _device(setup, "torch", "transformers")
    import torch
    import transformers
    from peer import generate

    dtype = torch.bfloat16 if setup.small or torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    sizes, prompts, new_tokens = generation_work(setup.small)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(transformers.Qwen2Config(**sizes), dtype=dtype).eval()
    generate(model, prompts, 2, ())
    for label, count in (("tokens/s", len(prompts)), ("one sequence, tokens/s", 1)):
        started = time.perf_counter()
        tokens = sum(map(len, generate(model, prompts[:count], new_tokens, ())))
        yield label, tokens / (time.perf_counter() - started)


def _device(setup: Setup, *libraries: str) -> str:
    if missing := [library for library in libraries if not importlib.util.find_spec(library)]:
        raise Skipped(f"needs {' and '.join(missing)}")
    import torch

    if not setup.small and torch.version.cuda is None:
        raise Skipped(f"torch {torch.__version__} is built without CUDA")
    return "cpu" if setup.small else "cuda"
