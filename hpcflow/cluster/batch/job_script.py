"""A batch job's script: what a profile asks for, in each queue's own terms. dask-jobqueue writes the lines."""

from __future__ import annotations

import math
import re
import shlex
from pathlib import Path
from typing import Any

from hpcflow.cluster.profile import QUEUES, Batch
from hpcflow.errors import InputError

# A user's directive that matches a pattern replaces our line, as a queue would refuse both or take the wrong one.
_REPLACED_BY = {
    "slurm": {"--mem": r"--mem(-per-cpu|-per-gpu)?\b(?!-)"},
    "sge": {"-pe": r"-pe\b", "-l mem_free": r"-l.*\b(mem_free|m_mem_free|h_vmem|h_data|h_rss|virtual_free|mem)="},
    "pbs": {"-l select": r"-l\s*(select|nodes)="},
    "moab": {"-l select": r"-l\s*(select|nodes)="},
}


def make_job(profile: Batch, address: str, name: str, folder: Path) -> Any:
    """One of dask-jobqueue's jobs. However its script ends, it writes the marker file `NAME.ended` in `folder`."""
    mark, log = (shlex.quote(str(path)) for path in (folder / f"{name}.ended", log_of(folder, name)))
    prologue = [f"trap {shlex.quote(f'touch {mark}')} EXIT", f"exec >>{log} 2>&1", "hpcflow_started=$(date +%s)"]
    job = job_class(profile.kind)(
        address,
        name=name,
        job_name="hpcflow",
        processes=1,
        job_script_prologue=prologue + profile.setup,
        python=" ".join([*_launcher(profile), shlex.quote(profile.python)]),
        worker_command="hpcflow.cluster.batch.job_main",
        worker_extra_args=["--job-spec", shlex.quote(str(folder / "job-spec")), "--started", "$hpcflow_started"],
        **_resources(profile),
    )
    job.job_header = _trimmed(job.job_header, profile)
    return job


def log_of(folder: Path, name: str) -> Path:
    return folder.with_name(f"{folder.name}-{name}.log")


def job_class(kind: str) -> Any:
    try:
        import dask_jobqueue
    except ImportError:
        raise InputError("A batch queue needs dask-jobqueue: install dask-hpcflow with its extra `batch`.") from None
    return getattr(dask_jobqueue, f"{QUEUES[kind]}Cluster").job_cls


def _launcher(profile: Batch) -> list[str]:
    """The words that start a rank for each worker, in a job of several nodes."""
    if profile.nodes == 1:
        return []
    if (launcher := profile.launcher or ("srun" if profile.kind == "slurm" else "mpirun")).split()[:1] == ["srun"]:
        # SLURM 22.05 does not pass a job's cores for each task on to its steps.
        return [launcher, f"--cpus-per-task={profile.threads}", "--kill-on-bad-exit"]
    return [launcher, "-n", str(profile.workers_per_job)]


def _resources(profile: Batch) -> dict[str, Any]:
    """The arguments of dask-jobqueue's job that make its header."""
    kind, cores, spans = profile.kind, profile.workers * profile.threads, profile.nodes > 1
    arguments: dict[str, Any] = {"cores": cores, "memory": profile.memory, "queue": profile.queue}
    arguments["project" if kind in ("lsf", "sge", "oar") else "account"] = profile.account
    minutes, seconds = divmod(math.ceil(profile.walltime), 60)
    arguments["walltime"] = "{:02}:{:02}:{:02}".format(*divmod(minutes, 60), seconds)
    own = ["-o /dev/null"] * (kind in ("slurm", "lsf"))
    match kind:
        case "slurm":
            arguments["job_mem"] = _size(profile.memory)
            if spans:
                arguments |= {"job_cpu": profile.threads, "job_directives_skip": ["#SBATCH -n 1"]}
                own += [f"--nodes={profile.nodes}", f"--ntasks-per-node={profile.workers}"]
        case "pbs" | "moab":
            ranks = f":mpiprocs={profile.workers}" * spans
            arguments["resource_spec"] = f"select={profile.nodes}:ncpus={cores}{ranks}:mem={_size(profile.memory)}B"
            own += ["-l place=scatter"] * spans
        case "lsf":
            from dask_jobqueue.lsf import lsf_detect_units

            # LSF counts whole minutes, and its units are powers of 1024 where dask-jobqueue divides by those of 1000.
            arguments["walltime"] = "{:02}:{:02}".format(*divmod(minutes + bool(seconds), 60))
            unit = arguments["lsf_units"] = lsf_detect_units()  # type: ignore[no-untyped-call]
            power = 1 + "kmgtpez".index(unit[0])
            arguments["mem"] = math.ceil(profile.memory / 1024**power) * 1000**power
            if spans:
                arguments |= {"ncpus": profile.workers_per_job, "job_directives_skip": ["span[hosts=1]"]}
                own.append(f'-R "span[ptile={profile.workers}] affinity[core({profile.threads})]"')
        case "sge":  # SGE multiplies a request by the number of slots.
            arguments["resource_spec"] = f"{profile.memory_resource or 'mem_free'}={_size(profile.memory / cores)}"
            own += [f"-pe {profile.parallel_environment} {cores}"] * (cores > 1)
        case "oar":
            arguments["memory_per_core_property_name"] = profile.memory_resource or "memcore"
    return arguments | {"job_extra_directives": own + profile.directives}


def _trimmed(header: str, profile: Batch) -> str:
    """The header without the lines that the profile omits, or replaces by directives of its own."""
    lines = {line: line.partition(" ")[2] for line in header.splitlines()}
    ours = {line: text for line, text in lines.items() if text not in profile.directives}
    for start in profile.omit:
        if not any(_starts(text, start) for text in ours.values()):
            raise InputError(
                f"The profile omits {start!r}, but no line of the job's header starts so. "
                f"Its lines are: {'; '.join(ours.values())}"
            )
    replaced = [
        start
        for start, pattern in _REPLACED_BY.get(profile.kind, {}).items()
        if any(re.match(pattern, directive) for directive in profile.directives)
    ]
    unwanted = {line for line, text in ours.items() if any(_starts(text, start) for start in profile.omit + replaced)}
    return "\n".join(line for line in lines if line not in unwanted)


def _starts(text: str, start: str) -> bool:
    """Whether a header's line starts with an option: `--mem` starts `--mem=4G`, but not `--mem-per-cpu=1G`."""
    return re.match(rf"{re.escape(start.rstrip('= '))}(?![\w-])", text) is not None


def _size(count: float) -> str:
    """A count of bytes as queues write it: in GiB if that is a whole number, and otherwise in MiB, rounded up."""
    mebibytes = math.ceil(count / 2**20)
    return f"{mebibytes}M" if mebibytes % 1024 else f"{mebibytes // 1024}G"
