"""The manual's examples run, and its links lead somewhere."""

import io
import re
import subprocess
import sys
import tarfile
from importlib import import_module
from pathlib import Path

import pytest
from ruamel.yaml import YAML

import hpcflow
from hpcflow.workflow import run_workflow

ROOT = Path(__file__).parent.parent
PACKAGES = [name for name in hpcflow.__all__ if (ROOT / "hpcflow" / name).is_dir()]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


RELEASE = "295e3e5"


def examples(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M)


def workflows(page):
    return [text for text in examples(page, "yaml") if re.search("^hpcflow: 1", text, re.M)]


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(examples(page, "python")))
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("page", [page for page in PAGES if workflows(page)], ids=lambda page: page.name)
def test_workflows_run(page, tmp_path, client):
    for number, text in enumerate(workflows(page)):
        (path := tmp_path / f"example{number}.yaml").write_text(text)
        run_workflow(path, out=tmp_path / path.stem, client=client)
        assert all((tmp_path / path.stem / name).exists() for name in YAML(typ="safe").load(text)["outputs"])


def test_the_examples_of_the_released_manual_still_run(tmp_path, client):
    """Those that today's manual has unchanged are left to the tests above."""
    archive = subprocess.run(["git", "archive", RELEASE, "README.md", "docs"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {RELEASE}, which this checkout lacks")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as released:
        released.extractall(tmp_path / "released", filter="data")
    pages = sorted((tmp_path / "released").rglob("*.md"))
    assert len(pages) > 15
    for page in pages:
        (folder := tmp_path / page.stem).mkdir()
        if examples(page, "python") not in [examples(each, "python") for each in PAGES]:
            test_python_examples_run(page, folder)
        if workflows(page) not in map(workflows, PAGES):
            test_workflows_run(page, folder, client)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.S)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("package", ["hpcflow", *(f"hpcflow.{name}" for name in PACKAGES)])
def test_public_names_exist(package):
    module = import_module(package)
    assert module.__all__ and [name for name in module.__all__ if not hasattr(module, name)] == []


def test_the_files_that_the_architecture_names_exist():
    named = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    files = [
        str(path) + "/" * path.is_dir()
        for top in ("hpcflow", "cli", "tests")
        for path in [ROOT / top, *(ROOT / top).rglob("*")]
    ]
    assert named and [name for name in named if not any(file.endswith(f"/{name}") for file in files)] == []
