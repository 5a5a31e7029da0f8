"""Runs a `kernel.launch` step."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache, wraps
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from hpcflow.kernel import Spec, Thread, to_host
from hpcflow.kernel.checked_launch import launch_on
from hpcflow.kernel.language.tracer import Kernel
from hpcflow.ops.code_hashing.source_code import Code
from hpcflow.ops.user_code.run_function import users_function
from hpcflow.program.driver.in_process import local_device


def launch_kernel(code: Code, spec: Spec, given: Mapping[str, Any], out: Mapping[str, Any]) -> dict[str, Any]:
    device = local_device()
    inputs = [device.copy(array) if array.ndim else array.item() for array in map(np.asarray, given.values())]
    outputs = {name: device.zeros(array["shape"], array["dtype"]) for name, array in out.items()}
    with users_function(code) as kernel:
        launch_on(device, _by_name(kernel, (*given, *out)), spec, *inputs, *outputs.values())
    return {name: to_host(array) for name, array in outputs.items()}


@lru_cache(64)
def _by_name(kernel: Kernel, names: tuple[str, ...]) -> Kernel:
    @wraps(kernel)
    def named(thread: Thread, *args: Any) -> None:
        kernel(thread, **dict(zip(names, args, strict=True)))

    # Error messages take the arrays' names from the signature, which must therefore list them in this order.
    vars(named)["__signature__"] = Signature([Parameter(name, Parameter.POSITIONAL_ONLY) for name in ("_", *names)])
    return named
