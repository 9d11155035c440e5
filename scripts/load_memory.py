"""Measures the host memory that loading a model as NF4 takes on a CPU, above an idle JAX process. Linux only."""

import argparse
import resource
import time

import jax
import psutil

from jtrain.jobs.source import folder_model
from jtrain.parallel.layout import Layout
from jtrain.parameters import size_in_bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a model folder or a Hub id")
    model = parser.parse_args().model
    jax.config.update("jax_platforms", "cpu")
    jax.numpy.zeros(1).block_until_ready()
    idle, started = psutil.Process().memory_info().rss, time.perf_counter()
    weights = folder_model(model, {"lora.quantize_base": True, "lora.double_quantize": True}).load(Layout.local())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{size_in_bytes(weights) / 1e9:.2f} GB of weights in {time.perf_counter() - started:.0f} s; "
        f"peak {(peak - idle) / 1e9:.2f} GB above an idle {idle / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
