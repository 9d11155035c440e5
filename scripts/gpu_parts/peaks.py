"""Writes a process's peak memory as it ends, to the file that GPU_CHECK_PEAKS names.

The main job loads this as `sitecustomize`, so that its command line is the user's own. From outside, a GPU shows only
XLA's whole pool, however little of it is used.
"""

import faulthandler
import json
import os
import resource
import signal
import sys
import threading
from pathlib import Path


def write_peaks(path: Path) -> None:
    threading.main_thread().join()  # not `atexit`: by then JAX has dropped its devices
    if "jax" not in sys.modules:
        return
    statistics = sys.modules["jax"].local_devices()[0].memory_stats()  # None on a CPU
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    path.write_text(json.dumps({"host": host, "device": statistics["peak_bytes_in_use"] if statistics else None}))


if destination := os.environ.pop("GPU_CHECK_PEAKS", None):  # popped, so that no child writes there
    faulthandler.register(signal.SIGUSR1)
    threading.Thread(target=write_peaks, args=[Path(destination)], name="peaks").start()
