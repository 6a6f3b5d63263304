"""Every Python example in the README, the manual and the docstrings runs."""

import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hvi

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_DOCTESTS = [p for p in sorted((ROOT / "hvi").rglob("*.py")) if ">>> " in p.read_text("utf-8")]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(p, id=p.name, marks=[] if p.name == "README.md" else pytest.mark.slow)
        for p in PAGES
        if BLOCK.search(p.read_text("utf-8"))
    ],
)
def test_page(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    env = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


@pytest.mark.parametrize("path", WITH_DOCTESTS, ids=lambda p: p.name)
def test_docstrings(path):
    name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    found = doctest.testmod(importlib.import_module(name))
    assert found.attempted > 0
    assert found.failed == 0


def test_the_api_page_lists_every_public_name():
    listed = re.findall(r"^::: hvi\.(\w+)$", (ROOT / "docs" / "api.md").read_text("utf-8"), re.M)
    assert set(listed) - {"extend", "julia"} == set(hvi.__all__)
