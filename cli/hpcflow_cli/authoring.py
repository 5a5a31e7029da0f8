"""The commands that help to write a workflow: ops, schema and new."""

from __future__ import annotations

import re
import textwrap
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from hpcflow.errors import InputError
from hpcflow.store import writing
from hpcflow_cli.printing import AsJson, say, show_json, show_table


def _op_names(incomplete: str) -> list[str]:
    from hpcflow.ops import all_ops

    return [name for name in all_ops() if name.startswith(incomplete)]


def ops(
    op: Annotated[
        str | None, typer.Argument(metavar="[OP]", help="An op or a family.", autocompletion=_op_names)
    ] = None,
    as_json: AsJson = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print the reference page.")] = False,
) -> None:
    """List the ops that a step can name, or explain one."""
    from hpcflow.ops import all_ops, find_op
    from hpcflow.ops.manual import describe, page

    chosen = [found for name, found in all_ops().items() if op in (None, name.partition(".")[0])] or [find_op(op or "")]
    manuals = list(map(describe, chosen))
    if as_json:
        show_json([asdict(manual) for manual in manuals])
    elif markdown:
        print(page(manuals), end="")
    elif len(manuals) > 1:
        show_table(["op", "what it does"], ([manual.name, manual.summary] for manual in manuals))
    else:
        say(manuals[0].name, bold=True)
        say(f"{textwrap.indent(manuals[0].text, '  ')}\n")
        for argument in manuals[0].arguments:
            say(f"{argument.name}: {argument.type} ({argument.default})", bold=True)
            if argument.text:
                say(textwrap.fill(argument.text, 110, initial_indent="    ", subsequent_indent="    "))


def schema(as_json: AsJson = True) -> None:
    """Print the JSON Schema of workflows, for completion in editors."""
    from hpcflow.workflow.parse.schema import workflow_schema

    show_json(workflow_schema())


def _examples() -> dict[str, Path]:
    from importlib.resources import files

    folder = Path(str(files("hpcflow_workflows")))
    patterns = ("*.yaml", "profiles/*.yaml", "profiles/*.sh")
    return {path.stem: path for pattern in patterns for path in sorted(folder.glob(pattern))}


def _example_names(incomplete: str) -> list[str]:
    return [name for name in _examples() if name.startswith(incomplete)]


def new(
    example: Annotated[
        str | None, typer.Argument(metavar="[EXAMPLE]", help="Leave it out for a list.", autocompletion=_example_names)
    ] = None,
) -> None:
    """Write an example workflow, cluster profile or job script here, with the files that it needs."""
    from hpcflow.formula import suggest

    examples = _examples()
    if example is None:
        first_lines = {
            name: re.findall("# (.*)", path.read_text(encoding="utf-8"))[0] for name, path in examples.items()
        }
        show_table(["example", "what it does"], map(list, first_lines.items()))
        return
    if (source := examples.get(example.removesuffix(".yaml").removesuffix(".sh"))) is None:
        raise InputError(f"there is no example '{example}'{suggest(example, examples)}")
    named = dict.fromkeys(re.findall(r"[\w/-]+\.\w+", source.read_text(encoding="utf-8")))
    siblings = [
        name for name in named if not name.endswith(".yaml") and name[0] != "/" and (source.parent / name).is_file()
    ]
    contents = {Path(name): (source.parent / name).read_bytes() for name in [source.name, *siblings]}
    for path, content in contents.items():
        if path.is_symlink() or (path.exists() and not (path.is_file() and path.read_bytes() == content)):
            raise InputError(f"'{path}' is already here, and differs from the example; move it, or use another folder")
    for path, content in contents.items():
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
    use = f"FILE --cluster {source.name}" if source.parent.name == "profiles" else source.name
    command = f"sbatch {source.name} FILE" if source.suffix == ".sh" else f"hpcflow run {use}"
    say(f"wrote {', '.join(map(str, contents))}; next: {command}")
