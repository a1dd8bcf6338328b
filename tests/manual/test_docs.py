import re
import subprocess
import sys
from pathlib import Path

import pytest

import prefect_hpcdask

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLE = re.compile(r"(<!-- not run -->\n+)?```python\n(.*?)```", re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples(runnable):
    return [
        pytest.param(code, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, (not_run, code) in enumerate(EXAMPLE.findall(page.read_text()))
        if runnable != bool(not_run)
    ]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        found = page.parent / path if path else page
        assert found.exists(), target
        assert not anchor or anchor in anchors(found), target


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    assert [
        page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text()
    ] == []
    api = (ROOT / "docs" / "api.md").read_text()
    assert [name for name in prefect_hpcdask.__all__ if f"`{name}" not in api] == []


@pytest.mark.parametrize("code", examples(runnable=True))
def test_examples_run(api, tmp_path, code):
    (tmp_path / "example.py").write_text(code)
    subprocess.run([sys.executable, "example.py"], cwd=tmp_path, check=True)


@pytest.mark.parametrize("code", examples(runnable=False))
def test_examples_that_need_a_cluster_are_python(code):
    assert compile(code, "example.py", "exec")
