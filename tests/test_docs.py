"""The docs against the product: their reports, their links and the API's tables."""

import inspect
import re
import shlex
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import torch

import lightning_memsize

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tests/benchmarks/*.md")])
SHOWN = [
    pytest.param(command, output, id=page.name)
    for page in PAGES
    for command, output in re.findall(r"```console\n\$ lightning-memsize (.*?)\n(.*?)```", page.read_text(), re.DOTALL)
]
ELLIPSIS = "...\n"


def comparable(text):
    """Without the lines of other packages, which move with each release."""
    return re.sub(r"\.py:\d+", ".py", text)


@pytest.mark.skipif(not torch.__version__.startswith("2.14."), reason="the docs' figures are from torch 2.14")
@pytest.mark.parametrize(("command", "shown"), SHOWN)
@pytest.mark.slow
def test_a_report_in_the_docs_is_what_its_command_prints(command, shown):
    arguments = [sys.executable, "-m", "lightning_memsize", *shlex.split(command)]
    printed = comparable(subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, timeout=600).stdout)
    for part in filter(None, comparable(shown).split(ELLIPSIS)):
        assert part in printed
        printed = printed.partition(part)[2]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_api_page_names_every_export_option_and_field():
    named = set(re.findall(r"(?:`|## )(\w+)", (ROOT / "docs/api.md").read_text()))
    assert set(lightning_memsize.__all__) <= named
    for function in lightning_memsize.MemSizeCallback, lightning_memsize.estimate:
        assert set(inspect.signature(function).parameters) <= named
    assert {field.name for field in fields(lightning_memsize.Estimate)} <= named


def test_every_file_and_class_that_the_design_names_exists():
    sources = list((ROOT / "lightning_memsize").rglob("*.py"))
    paths = [path.as_posix() for path in (*sources, *(ROOT / "tests").rglob("*.py"))]
    code = "".join(path.read_text() for path in sources)
    design = (ROOT / "DESIGN.md").read_text()
    for name in re.findall(r"`([\w/]+(?:\.py|/))`", design):
        assert any(f"/{name}" in path for path in paths), name
    for name in re.findall(r"`([A-Z][a-z]\w+)`", design):
        assert re.search(rf"\b{name}\b", code), name
