"""What the cards of this host are doing, from NVML."""

import contextlib
from collections.abc import Callable
from typing import Any

import pynvml

_READINGS: dict[str, Callable[[Any], Any]] = {
    "name": lambda card: pynvml.nvmlDeviceGetName(card),
    "utilization_percent": lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
    "memory_used_bytes": lambda card: pynvml.nvmlDeviceGetMemoryInfo(card).used,
    "memory_total_bytes": lambda card: pynvml.nvmlDeviceGetMemoryInfo(card).total,
    "temperature_c": lambda card: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
    "power_w": lambda card: pynvml.nvmlDeviceGetPowerUsage(card) / 1000,
}


def find_gpus() -> list[Any]:
    """Empty without a driver."""
    try:
        pynvml.nvmlInit()
        return [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
    except pynvml.NVMLError:
        return []


def read_gpu(card: Any) -> dict[str, Any]:
    """A reading that the card does not offer is None."""
    readings = dict.fromkeys(_READINGS)
    for name, read in _READINGS.items():
        with contextlib.suppress(pynvml.NVMLError):
            readings[name] = read(card)
    return readings
