"""Calls the CUDA driver's API, and raises for any status but success."""

from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from rowsplit.errors import DeviceError, OutOfMemoryError


def call(function: Callable[..., Any], *arguments: Any) -> Any:
    status, *results = function(*arguments)
    if status != 0:
        kind = OutOfMemoryError if status.name == "CUDA_ERROR_OUT_OF_MEMORY" else DeviceError
        raise kind(f"{function.__name__} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def new_event() -> Any:
    return call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
