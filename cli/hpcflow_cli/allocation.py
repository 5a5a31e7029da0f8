"""What `hpcflow plan --cluster` prints."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import TYPE_CHECKING

from hpcflow_cli.printing import counted, duration, say, show_table, size

if TYPE_CHECKING:
    from hpcflow.workflow.plan.allocation import Allocation, StepAllocation


def show_allocation(allocation: Allocation) -> None:
    site, steps = allocation.site, allocation.steps
    each = counted(site.workers, "GPU") if site.device == "gpu" else counted(site.workers, "worker")
    cores = f" of {counted(site.threads, 'core')}" * (site.device == "cpu")
    jobs = f", in jobs of {counted(site.nodes_per_job, 'node')} and {duration(site.walltime)}" if site.walltime else ""
    say(f"up to {counted(site.nodes, 'node')}, each with {each}{cores} and {size(site.memory)} a worker{jobs}\n")
    if not steps:
        say("nothing is left to run")
        return
    header = ["step", "points", "workers", "nodes", "memory", "iterations", "each", "at once", "node-hours", "disk"]
    show_table(header, map(_row, steps))
    least = "at least " * bool(allocation.unknown)
    also = f"{_hours(allocation.gpu_hours)} GPU" if allocation.gpu_hours else f"{_hours(allocation.core_hours)} core"
    filled = f", or {counted(allocation.jobs, 'full job')}" if allocation.jobs else ""
    disk = {"store": allocation.store_bytes, "outputs": allocation.output_bytes}
    disk["checkpoints"] = allocation.checkpoint_bytes
    say(f"\ncompute  {least}{_hours(allocation.node_hours)} node-hours ({also}-hours){filled}")
    say(f"time     {least}{duration(3600 * allocation.hours)} on up to {counted(allocation.most_nodes, 'node')}")
    total = "at least " * allocation.disk_is_least + size(sum(disk.values()))
    say(f"disk     {total}: {', '.join(f'{name} {size(n)}' for name, n in disk.items())}")
    learned = _by_statement({step.name: step.learned for step in steps})
    guessed = [*site.guessed, *_by_statement({step.name: step.guessed for step in steps})]
    for title, lines in (("learned from the store", learned), ("guessed (~)", guessed)):
        if lines:
            say("\n    ".join([f"\n{title}:", *lines]))
    if any(step.guessed for step in steps):
        say("\nTo replace the guesses, run a few points into the same store, and plan again.")
    for complaint in allocation.too_large:
        say(f"cannot run there: {complaint}", fg="yellow")


def _by_statement(statements: Mapping[str, list[str]]) -> list[str]:
    """A line for each statement, with the steps that it is true of."""
    steps = defaultdict(list)
    for name, texts in statements.items():
        for text in texts:
            steps[text].append(name)
    return [f"{', '.join(names)}: {text}" for text, names in steps.items()]


def _row(step: StepAllocation) -> list[str]:
    about = "~" * bool(step.guessed)
    return [
        step.name,
        f"{step.points:,}",
        f"{step.workers:,}",
        f"{step.nodes:,}",
        size(step.memory) if step.memory else "",
        "" if step.iterations is None else f"{step.iterations:,.0f}",
        "?" if step.seconds is None else about + duration(step.seconds),
        f"{step.at_once:,}",
        "?" if step.node_hours is None else about + _hours(step.node_hours),
        size(step.stored_bytes),
    ]


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2f}" if hours >= 0.005 else "<0.01"
