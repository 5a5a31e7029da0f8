"""The environment variables that a text reads, as far as they could change a result."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from hpcflow.ops.user_code.undeclared.program_text import ProgramText

_USE = re.compile(r"\$(?:([A-Za-z_]\w*)|\{([A-Za-z_]\w*)(?::?[-=?][^{}]*)?\})", re.ASCII)
_START = re.compile(r"\$\{?([A-Za-z_]\w*)", re.ASCII)
_NAME = re.compile(r"\b[A-Za-z_]\w+", re.ASCII)
_ASSIGNMENT = re.compile(r"""(?:^|[\s;])([A-Za-z_]\w*)=["']?([^\s;"'`()]+)""", re.ASCII)

_IRRELEVANT = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|SHLVL|(OLD)?PWD|TMP(DIR)?|TEMP|HOST(NAME)?|DISPLAY|(COLOR)?TERM|COLUMNS|LINES|_"
    r"|IFS|RANDOM|LINENO|SECONDS|PPID|E?UID|OPTARG|OPTIND|FUNCNAME|PIPESTATUS|JOB_ID|JOB_NAME|NSLOTS"
    r"|\w+_(NUM_THREADS|VISIBLE_DEVICES)|PYTHON\w+"
    r"|(BASH|SSH|XDG|LD|MALLOC|CONDA|DASK|HPCFLOW|OMP|SLURM|PBS|SGE|LSB|LSF|OAR|FLUX|OMPI|PMIX?|I_MPI|UCX)_\w+"
)
"""These say where a step runs and on how many cores. They differ in each session or job, and count in no key."""
_ARRAY_INDEX = re.compile(r"SLURM_ARRAY_TASK_\w+|PBS_ARRAY(ID|_INDEX)|SGE_TASK_\w+|LSB_JOBINDEX|OAR_ARRAY_INDEX")
"""These count all the same, since they tell each job of an array what to compute."""


def read_by(text: ProgramText) -> set[str]:
    """The words that may be variables: those after a `$`, and all words if the text calls `getenv` or the like."""
    return {*_START.findall(text.names), *text.constants, *(names_in(text.names) if text.reads_environment else ())}


def names_in(text: str) -> set[str]:
    return set(_NAME.findall(text))


def relevant(names: Iterable[str], environment: Mapping[str, str]) -> set[str]:
    """The names that may change a result, among those that are set or are in capitals and so may be set later."""
    possible = (name for name in names if name.isidentifier() and (name.isupper() or name in environment))
    return {name for name in possible if _ARRAY_INDEX.fullmatch(name) or not _IRRELEVANT.fullmatch(name)}


def expanded(text: str, environment: Mapping[str, str]) -> str:
    """The text with each `$name` replaced, if that variable is set or the text itself assigns it."""
    assigned: dict[str, str] = {}

    def value(use: re.Match[str]) -> str:
        name = use[1] or use[2]
        return assigned.get(name) or environment.get(name, use[0])

    for name, given in _ASSIGNMENT.findall(text):
        if len(given := _USE.sub(value, given)) < 4096 and not given.endswith("$"):
            assigned[name] = given
    return _USE.sub(value, text)
