"""The Python in the README and the manual runs, and their links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(), {}
    for code in re.findall(r"(?ms)^```python\n(.*?)^```", text):
        exec(compile(code, str(page), "exec"), names)
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [
                re.sub(r"[^\w\- ]", "", h).lower().replace(" ", "-") for h in headings
            ]


def test_the_readmes_program_runs_in_a_process_of_its_own():
    (code,) = re.findall(r"(?ms)^```python\n(.*?)^```", PAGES[0].read_text())
    subprocess.run([sys.executable, "-c", code], check=True)
