"""A profile: a YAML file, apart from any workflow, that says where workers come from."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator
from pydantic import ValidationInfo as Info

from hpcflow.errors import InputError
from hpcflow.formula import suggest
from hpcflow.validation import Arguments, Count, Natural, explain, shown
from hpcflow.yaml_document import SourceError, YamlDocument

MAX_COUNT = 100_000
TEXTS = ("queue", "account", "directives", "omit", "setup", "folder")
"""The settings that are taken as they were typed, since the account 0042 is not the account 42."""
QUEUES = {"slurm": "SLURM", "pbs": "PBS", "lsf": "LSF", "sge": "SGE", "moab": "Moab", "oar": "OAR"}

# Dask could read times and sizes, but `hpcflow plan` reads a profile without importing it.
_TIME_UNITS = {
    spelling: seconds
    for word, short, seconds in [
        ("millisecond", "ms", 1e-3),
        ("second", "s", 1),
        ("minute", "m", 60),
        ("hour", "h", 3600),
        ("day", "d", 86400),
        ("week", "w", 7 * 86400),
    ]
    for spelling in (word, f"{word}s", short)
} | {"min": 60}


class ProfileError(SourceError):
    subject = "profile"
    max_bytes = 64 << 10


def _bytes(value: object) -> int:
    """A bare K, M, G or T counts in powers of 1024, as it does for every batch system."""
    with suppress(ValueError, OverflowError):
        if isinstance(value, str) and (size := re.fullmatch(r"([\d.]+) *([kmgt])(i?b?)", value.strip().lower())):
            return int(float(size[1]) * (1000 if size[3] == "b" else 1024) ** ("kmgt".index(size[2]) + 1))
    raise ValueError(f"expected a size with its unit, such as 240GB or 64GiB, but found {shown(value)}")


def _seconds(value: object) -> float:
    text = value.strip() if isinstance(value, str) else ""
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", text):
        return sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1), strict=True))
    with suppress(ValueError, KeyError):
        if time := re.fullmatch(r"([\d.]+) *([a-z]+)", text.lower()):
            return float(time[1]) * _TIME_UNITS[time[2]]
    raise ValueError(
        f"expected hours:minutes:seconds or a time with its unit, such as 02:00:00 or 90m, but found {shown(value)}"
    )


def _beside_profile(path: Path, info: Info) -> Path:
    return Path(info.context or ".").absolute() / path.expanduser()


def _exists(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"there is no file {path}")
    return path


def _lower_case(value: object) -> object:
    return value.strip().lower() if isinstance(value, str) else value


def _unquoted(value: object) -> object:
    """A count in quotes, as the templates that write profiles often give it, can mean nothing else."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value) else value


def _one_line(text: str) -> str:
    """A second line would become a command in the job's script."""
    if not re.fullmatch(r"[^\r\n]+", text):
        raise ValueError(f"expected one line of text, but found {shown(text)}")
    return text


Size = Annotated[int, BeforeValidator(_bytes), Field(gt=0)]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]
ZeroOrMore = Annotated[Natural, Field(le=MAX_COUNT), BeforeValidator(_unquoted)]
OneOrMore = Annotated[Count, Field(le=MAX_COUNT), BeforeValidator(_unquoted)]
Line = Annotated[str, AfterValidator(_one_line)]
LocalPath = Annotated[Path, AfterValidator(_beside_profile)]
File = Annotated[LocalPath, AfterValidator(_exists)]


class Local(Arguments):
    kind: Literal["local", "cuda"]
    workers: OneOrMore | None = None
    threads: OneOrMore | None = None
    device: Annotated[Literal["auto", "cpu", "gpu"], BeforeValidator(_lower_case)] = "auto"
    cpu_workers: ZeroOrMore = 0
    memory: Size | None = None
    gpu_memory: Size | None = None
    dashboard: bool = True


class Tls(Arguments):
    ca_file: File
    cert: File
    key: File | None = None


class Existing(Arguments):
    kind: Literal["scheduler"]
    address: Line | None = None
    file: File | None = None
    tls: Tls | None = None
    timeout: Seconds = 10

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.address is None) == (self.file is None):
            raise ValueError("give the scheduler's address or its file, and not both")
        return self


def _as_most_jobs(given: object) -> object:
    return {"max": given} if isinstance(given, int | str) else given


class Jobs(Arguments):
    min: ZeroOrMore = 0
    max: OneOrMore = 1

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if "max" not in self.model_fields_set:
            object.__setattr__(self, "max", max(self.min, 1))
        if self.min > self.max:
            raise ValueError(f"min is {self.min}, which is above max, {self.max}")
        return self


class Batch(Arguments):
    """Workers from a batch system. A job has `nodes` nodes, and `workers` and `memory` are those of one node."""

    kind: str
    walltime: Seconds
    memory: Size
    jobs: Annotated[Jobs, BeforeValidator(_as_most_jobs)] = Jobs()
    nodes: OneOrMore = 1
    workers: OneOrMore = 1
    threads: OneOrMore = 1
    device: Annotated[Literal["cpu", "gpu"], BeforeValidator(_lower_case)] = "cpu"
    gpu_memory: Size | None = None
    queue: Line | None = None
    account: Line | None = None
    directives: list[Line] = Field(default=[])
    omit: list[Line] = Field(default=[])
    parallel_environment: Line = "smp"
    memory_resource: Line | None = None
    setup: list[str] = Field(default=[])
    python: Line = sys.executable
    launcher: Line | None = None
    protocol: Annotated[Literal["tls", "ucx"], BeforeValidator(_lower_case)] = "tls"
    interface: Line | None = None
    host: Line | None = None
    folder: LocalPath | None = None
    lifetime: Seconds | None = None
    idle: Seconds = 60
    dashboard: bool = True

    @property
    def workers_per_job(self) -> int:
        return self.nodes * self.workers

    @model_validator(mode="after")
    def _suits_the_queue(self) -> Self:
        for setting, kinds in (("parallel_environment", ["sge"]), ("memory_resource", ["sge", "oar"])):
            if setting in self.model_fields_set and self.kind not in kinds:
                raise ValueError(f"{setting} is only for {' and '.join(kinds)}; leave it out")
        return self

    @model_validator(mode="after")
    def _can_span_nodes(self) -> Self:
        if self.nodes > 1 and self.kind in ("sge", "oar"):
            raise ValueError(f"a job of {self.kind} has one node; leave nodes out, and allow more jobs")
        if self.launcher and self.nodes == 1:
            raise ValueError("launcher is only for a job of several nodes; give nodes, or leave it out")
        return self

    @model_validator(mode="after")
    def _retires_in_time(self) -> Self:
        if self.lifetime and self.lifetime >= self.walltime:
            raise ValueError(f"lifetime is {self.lifetime:g} s; it must be below the walltime, {self.walltime:g} s")
        return self


Profile = Local | Existing | Batch
P = TypeVar("P", bound=Profile | None)
KINDS: dict[str, type[Profile]] = {"local": Local, "cuda": Local, "scheduler": Existing}
KINDS.update((queue, Batch) for queue in QUEUES)


def read_profile(path: str | Path) -> Profile:
    """Every mistake is reported at once, with its line and column."""
    source = YamlDocument.read(path, ProfileError)
    source.check()
    if not isinstance(source.data, dict) or not isinstance(kind := _lower_case(source.data.get("kind")), str):
        raise InputError(f"{path}: a profile starts with `kind:`, and one of {', '.join(KINDS)}")
    if kind not in KINDS:
        source.complain(("kind",), f"there is no kind {kind!r}{suggest(kind, KINDS)}")
        source.check()
    typed = {key: source.as_typed((key,), source.data[key]) for key in TEXTS if source.data.get(key) is not None}
    given = {**source.data, **typed, "kind": kind}
    try:
        profile = KINDS[kind].model_validate(given, context=Path(path).parent)
    except ValidationError as error:
        for mistake in explain(error, KINDS[kind], given):
            source.report(mistake)
    source.check()
    return profile


def resized(profile: P, **choices: object) -> P:
    """The profile with the command line's choices that are not None. Of those, a batch profile takes only a device."""
    given = {name: value for name, value in choices.items() if value is not None}
    if isinstance(profile, Local):
        return profile.model_copy(update=given)
    if isinstance(profile, Batch) and "device" in given:
        profile = profile.model_copy(update={"device": given.pop("device")})
    if given:
        raise InputError(f"This cluster has its own {' and '.join(given)}. Leave out --{' and --'.join(given)}.")
    return profile
