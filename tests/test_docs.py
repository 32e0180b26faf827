"""Whatever the README, the manual, the docstrings and the examples show must run."""

import doctest
import importlib
import os
import pkgutil
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tinygrad_mlp as tg

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
MODULES = [module.name for module in pkgutil.walk_packages(tg.__path__, "tinygrad_mlp.")]
OPTIONAL = ("torch", "dask")
LEAST_ACCURACY = {
    "iris": {"training": 97, "held-out": 90},
    "digits": {"held-out": 96},
    "table_to_onnx": {"test": 95},
}


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_page_runs(page, tmp_path):
    """In a process of its own, as a reader would run it."""
    missing = [name for name in OPTIONAL if importlib.util.find_spec(name) is None]
    blocks = [b for b in python_blocks(page) if not any(name in b for name in missing)]
    (tmp_path / "page.py").write_text("\n".join(blocks), "utf-8")
    environment = os.environ | {"MPLBACKEND": "Agg"}
    subprocess.run([sys.executable, "page.py"], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_docstring_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs={"np": np, "tg": tg})
        for name in MODULES
    ]
    assert sum(result.attempted for result in results) > 30
    assert sum(result.failed for result in results) == 0


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text("utf-8")
    assert [name for name in tg.__all__ if not getattr(tg, name).__doc__] == []
    assert [name for name in tg.__all__ if not re.search(rf"`{name}\b", reference)] == []


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.py")), ids=lambda p: p.name)
def test_example_runs(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(path), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed
    for rows, least in LEAST_ACCURACY.get(path.stem, {}).items():
        assert float(re.search(rf"{rows} accuracy: ([\d.]+)%", printed)[1]) >= least
