"""A run from start to end: lock its folders, compute what is missing, write the outputs and save the summary."""

from __future__ import annotations

import logging
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hpcflow.cluster.ranks.rank_process import join_ranks
from hpcflow.errors import HpcflowError, InputError
from hpcflow.store import locked
from hpcflow.workflow.execute.error_messages import collecting_warnings, explain
from hpcflow.workflow.execute.options import RunOptions
from hpcflow.workflow.execute.stop_signals import StopSignals
from hpcflow.workflow.execute.write_outputs import set_aside_stale_outputs, write_output
from hpcflow.workflow.output.result_reader import ResultReader
from hpcflow.workflow.parse.loader import Description
from hpcflow.workflow.parse.structure import WorkflowError
from hpcflow.workflow.parse.template_values import nest
from hpcflow.workflow.parse.templates import compile_value
from hpcflow.workflow.plan.output_files import OutputFile
from hpcflow.workflow.plan.planner import PathLike, Plan, plan_workflow
from hpcflow.workflow.plan.step_queue import Unavailable
from hpcflow.workflow.records.summary import RECORD, StepState, Summary, last_summary, name_of, write_record
from hpcflow.yaml_document import YamlDocument

if TYPE_CHECKING:
    from hpcflow.workflow.execute.cluster_session import ClusterSession

log = logging.getLogger("hpcflow")

_RECORD_SECONDS = 1.0
_MAX_FAILURES = 1000
_REPAIRS = 3


class RunFailed(HpcflowError):
    """Some steps failed. `run` has the summary, and the results of the others."""

    run: Run


class Run:
    """One run of a plan. `watch` is called with the summary several times a second while steps run."""

    def __init__(self, plan: Plan, options: RunOptions, watch: Callable[[Summary], None] | None = None) -> None:
        self.plan, self.options, self.watch = plan, options, watch
        store = plan.store.root
        inside = store.is_relative_to(plan.out.absolute())
        name = str(plan.workflow.path or plan.workflow.name)
        self.summary = Summary(name, str(plan.out), os.path.relpath(store, plan.out) if inside else str(store))
        self.summary.started = plan.started
        self._failed_outputs: list[dict[str, str]] = []
        self._saved = 0.0
        self._signals = StopSignals()
        self._only_reads = _is_read_only(plan.store.base)

    def value(self, reference: str) -> Any:
        """A stored result, such as "total" or "fit.mass", in nested lists over the axes that it varies along."""
        from hpcflow.ops.user_code.run_function import as_plain

        workflow, source = self.plan.workflow, YamlDocument("value", error=WorkflowError)
        template = compile_value("$" + reference.removeprefix("$"), (), source, workflow.names)
        source.check()
        output = OutputFile(reference, template, (), {}, workflow.axes_of(template))
        results = self.plan.queue.results
        for use in output.describe(self.plan.graph)[1]:
            if self.plan.queue.find(use.node) is None:
                raise InputError(f"{use.node} has no stored result")
        values = ResultReader(self.plan.store).values(output, self.plan.graph, results)
        return nest(as_plain(values), tuple(map(len, output.axes)))

    def execute(self) -> None:
        plan, summary = self.plan, self.summary
        if not self.options.client:
            join_ranks()
        with self._signals.handled(), ExitStack() as stack:
            if _is_read_only(plan.out / RECORD) and self._report_finished():
                return
            busy = f"another run is writing to '{plan.out}'; wait for it, or choose another --out"
            stack.enter_context(locked(plan.out / RECORD / "lock", busy))
            if not self._only_reads:
                busy = f"the store '{plan.store.root}' is being cleaned; run again in a moment"
                self._locks = stack.enter_context(locked(plan.store.base / "lock", busy, shared=True))
            stack.enter_context(collecting_warnings(summary.warnings))
            plan.hash_inputs()
            if self._only_reads and plan.queue.todo:
                raise InputError(
                    f"the store '{plan.store.root}' is read-only, and lacks {next(iter(plan.queue.todo))}; "
                    "copy it to a place that you may write to, or choose another --store"
                )
            summary.outputs = set_aside_stale_outputs(plan)
            keys = self._save_record(None)
            try:
                self._work(stack)
                summary.state = "done" if self._is_done() else "failed"
            except BaseException as error:
                summary.state = "failed" if isinstance(error, Exception) else "interrupted"
                raise
            finally:
                self._save_record(keys)

    def _report_finished(self) -> bool:
        """Whether a read-only --out already has every result and output. If so, this fills in the summary."""
        plan, last = self.plan, last_summary(self.plan.out)
        if last is None or plan.queue.todo or len(current := plan.current_outputs()) < len(plan.outputs):
            return False
        self.summary.outputs = {
            name: replace(old, state="current") for name, old in last.outputs.items() if name in current
        }
        self.summary.state = "done"
        self._count()
        return True

    def _work(self, stack: ExitStack) -> None:
        """Compute the missing results and write the outputs.

        Writing an output may reveal that a stored array is damaged. Its node is then queued again, hence the loop.
        """
        session: ClusterSession | None = None
        for repairs_left in range(_REPAIRS, -1, -1):
            if self.plan.queue.todo:
                from hpcflow.workflow.execute.cluster_session import open_session

                session = session or stack.enter_context(
                    open_session(self.plan, self._locks, self.options, self.summary)
                )
                session.compute(self._tick, self._signals)
            for output in self.plan.outputs:
                if self.summary.outputs[output.name].state == "waiting":
                    self._write_output(output, bool(repairs_left) and not self._only_reads)

    def _is_done(self) -> bool:
        """Whether every output is there, and every failed point is one that `allow_missing` let drop out."""
        queue = self.plan.queue
        written = all(output.state in ("written", "current") for output in self.summary.outputs.values())
        return written and all(map(queue.may_be_missing, [*queue.failed, *queue.blocked]))

    def _write_output(self, output: OutputFile, may_repair: bool) -> None:
        queue, states = self.plan.queue, self.summary.outputs
        key, uses, _ = output.describe(self.plan.graph)
        if any(use.node in queue.failed or use.node in queue.blocked for use in uses):
            states[output.name].state = "blocked"
            return
        if any(use.node in queue.todo for use in uses):
            return
        try:
            states[output.name] = write_output(self.plan, output, key)
        except Exception as error:
            if isinstance(error, Unavailable) and may_repair:
                for node in error.nodes:
                    log.warning("%s will be computed again: %s", node, error)
                    queue.lose(node, corrupt=True)
                    queue.demand(node)
            else:
                states[output.name].state = "failed"
                self._failed_outputs.append(
                    {"step": f"the output {output.name}", "point": "", "message": explain(error)}
                )

    def _count(self) -> None:
        """Bring the summary's counts and failures up to date. The queue may be changing in another thread."""
        queue, summary = self.plan.queue, self.summary
        summary.seconds = time.time() - summary.started
        for name, nodes in self.plan.graph.nodes.items():
            counts = dict.copy(queue.counts[name])
            summary.steps[name] = StepState(nodes[0].step.settings.op, len(nodes), **counts)
        failed = list(queue.failed.copy().items())[:_MAX_FAILURES]
        summary.failures = [
            {"step": n.step.name, "point": n.label, "message": text} for n, text in failed
        ] + self._failed_outputs

    def _tick(self) -> None:
        self._count()
        if self.watch:
            self.watch(self.summary)
        if time.monotonic() - self._saved > _RECORD_SECONDS:
            self._saved = time.monotonic()
            with suppress(OSError):
                self.summary.save()

    def _save_record(self, before: dict[str, dict[str, str]] | None) -> dict[str, dict[str, str]]:
        """Save the summary and, if they differ from `before`, the nodes' keys, which are returned.

        No result depends on this record, so a failure to write it is only a warning.
        """
        plan = self.plan
        keys = {name: {node.label: node.key for node in nodes} for name, nodes in plan.graph.nodes.items()}
        self._count()
        self._saved = time.monotonic()
        try:
            if keys != before and not self._only_reads:
                plan.store.remember_run(plan.out, keys)
            if before is None:
                axes = {name: axis.columns() for name, axis in plan.workflow.axes.items()}
                steps = {name: [axis.name for axis in step.axes] for name, step in plan.workflow.steps.items()}
                text = "\n".join(plan.workflow.source.lines)
                write_record(
                    plan.out, "workflow.json", {"axes": axes, "steps": steps, "text": text, "set": plan.workflow.values}
                )
            self.summary.save()
        except OSError as error:
            log.warning("cannot keep the record of this run: %s", explain(error))
        return keys


def _is_read_only(folder: Path) -> bool:
    return not os.access(folder, os.W_OK) and os.access(folder, os.R_OK)


def run_workflow(
    description: Description,
    values: Mapping[str, Any] | None = None,
    *,
    out: PathLike | None = None,
    store: PathLike | None = None,
    watch: Callable[[Summary], None] | None = None,
    **options: Any,
) -> Run:
    """Run a workflow, with `values` in place of params and axes, as `hpcflow run` does.

    `options` are `client` (your own blocking Dask client), or `cluster`, `workers`, `threads` and `device`;
    `lowering`; and `checkpoint`. It raises `WorkflowError` before anything runs, or `RunFailed` after the rest has.
    On a signal that precedes the end of a job's wall time, it writes checkpoints and raises `SystemExit`.
    """
    if not options.get("client"):
        join_ranks()  # Under a launcher, only rank 0 plans.
    run = Run(plan_workflow(description, values, out=out, store=store), RunOptions(**options), watch)
    run.execute()
    failures = "\n".join(f"{name_of(failure)}: {failure['message']}" for failure in run.summary.failures[:10])
    for warning in run.summary.warnings:
        warnings.warn(warning, stacklevel=2)
    if run.summary.state != "done":
        error = RunFailed(failures)
        error.run = run
        raise error
    if failures:
        warnings.warn(f"failed points dropped out, as allow_missing lets them:\n{failures}", stacklevel=2)
    return run
