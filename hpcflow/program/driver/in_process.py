"""Running a job in this process, with no cluster."""

from __future__ import annotations

import os
import sys
import traceback
from typing import Any, TypeVar

from hpcflow.field.fetching import value_of, values_of
from hpcflow.kernel import Device, get_device
from hpcflow.machine import usable_cores
from hpcflow.program.driver.running_job import RunningJob
from hpcflow.program.lowering.executor import Executor
from hpcflow.program.lowering.routing import Router
from hpcflow.program.phases import Outcome, Program
from hpcflow.program.requests import Fetch, Job, Locate, Request, Resources, Survey, Wait

T = TypeVar("T")


def local_device() -> Device:
    """Inside a task, the worker's device. Elsewhere, all the cores that this process may use."""
    if "distributed" in sys.modules:
        from hpcflow.program.lowering.worker_traits import this_worker

        if worker := this_worker():
            return get_device("gpu" if worker.state.total_resources.get("GPU") else "cpu")
    return get_device("cpu", None if "HPCFLOW_THREADS" in os.environ else usable_cores())


def run_inline(job: Job[T], device: Device | None = None) -> T:
    device, running = device or local_device(), RunningJob(job)
    for request in running:
        try:
            running.answer(_answer(request, device))
        except Exception as error:
            running.fail(error)
        del request  # It holds the program's inputs.
    return running.result


def _answer(request: Request, device: Device) -> Any:
    match request:
        case Program():
            return execute(request, device)
        case Survey():
            return Resources(1, device.kind, device.threads, device.memory(), device.vector_bytes)
        case Fetch(blocks):
            return values_of(blocks)
        case Wait(future):
            return future.result()
        case Locate(blocks):
            return [[] for _ in blocks]
    return None


def execute(program: Program, device: Device) -> Outcome:
    inputs = {
        name: {index: value_of(block) for index, block in enumerate(blocks) if block is not None}
        for name, blocks in program.inputs.items()
    }
    executor = Executor(program, device, Router([0] * program.blocks), inputs)
    try:
        executor.burst()
    except Exception as error:
        # A job may catch this and go on, and the error's frames would keep the program's memory meanwhile.
        executor.values.clear()
        traceback.clear_frames(error.__traceback__)
        raise
    outputs = {name: tuple(values.get(name) for values in executor.values.values()) for name in program.outputs}
    scalars = {name: tuple(by_block.values()) for name, by_block in executor.scalars(program.scalars).items()}
    return Outcome(outputs, scalars, seconds=dict(executor.seconds))
