"""The entry point. Each command imports the library only when it runs, so that `--help` is quick."""

from __future__ import annotations

import atexit
import gc
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Annotated, NoReturn

import typer

import hpcflow
from hpcflow.cluster.launcher import find_launch, forget_launch
from hpcflow.cluster.signals import WARNINGS, exit_on_warning
from hpcflow.errors import HpcflowError, InputError
from hpcflow_cli import authoring, cluster, ctx, doctor, results, workflows

app = typer.Typer(
    help="Run lattice QCD, stencil and tensor campaigns from a YAML file. Start with: hpcflow new pion",
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for command in (
    *(workflows.run, workflows.check, workflows.plan),
    *(results.status, results.report, results.clean),
    *(authoring.ops, authoring.schema, authoring.new, doctor.doctor),
):
    app.command()(command)
app.add_typer(cluster.app, name="cluster")
app.add_typer(ctx.app, name="ctx")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hpcflow {hpcflow.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def _prepare_process() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for number in WARNINGS:
        signal.signal(number, exit_on_warning)
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Raise the limit on open files, since each large array that is read from the store keeps one open.
    with suppress(ValueError):
        most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    # Skip the garbage collection at exit, which would walk every object that Dask and NumPy made.
    atexit.register(gc.freeze)
    # For the same reason, this process collects less often. Its forks are workers, which must free arrays promptly.
    thresholds = gc.get_threshold()
    os.register_at_fork(after_in_child=lambda: gc.set_threshold(*thresholds))
    gc.set_threshold(20_000, *thresholds[1:])


def _leave_to_rank_zero() -> None:
    """Under a launcher only rank 0 runs the command. The other ranks are its workers, or have nothing to do."""
    if launch := find_launch():
        from hpcflow.cluster.ranks.rank_process import join_ranks

        if sys.argv[1:2] in (["run"], ["doctor"]):
            join_ranks()
        elif launch.rank:
            sys.exit(os.EX_OK)
    forget_launch()


def main() -> NoReturn:
    """Exit codes: 0 done, 1 something failed, 2 refused before anything ran, 75 out of wall time, 130 interrupted."""
    _prepare_process()
    # Open MPI gives its ranks a terminal, even if its own output goes to a file.
    color = False if "OMPI_COMM_WORLD_RANK" in os.environ else None
    try:
        _leave_to_rank_zero()
        app(prog_name="hpcflow", color=color)
    except KeyboardInterrupt:
        sys.exit(130)
    except HpcflowError as error:
        from hpcflow_cli.printing import show_error

        show_error(error)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except OSError as error:
        print(f"error: {error.strerror or error}{f': {error.filename}' * bool(error.filename)}", file=sys.stderr)
        sys.exit(1)
    sys.exit(os.EX_OK)
