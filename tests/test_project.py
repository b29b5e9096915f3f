"""The package's imports, and its docs."""

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest

import fastpg as pg

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_import_loads_no_optional_dependency():
    code = "import sys, fastpg; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {
        "torch",
        "jax",
        "gymnasium",
        "matplotlib",
        "mpmath",
        "pandas",
        "dask",
        "distributed",
    } & set(loaded)


def test_a_missing_extra_is_named():
    code = "import sys; sys.modules['matplotlib'] = None; import fastpg.plot"
    assert (
        "pip install matplotlib"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for module in (pg, pg.estimators, pg.optimizers, pg.examples, pg.plot, pg.jax):
        for name in module.__all__:
            member = getattr(module, name)
            methods = (
                [x for x in vars(member) if not x.startswith("_")]
                if inspect.isclass(member)
                else []
            )
            assert member.__doc__, name
            for word in (name, *methods):
                assert re.search(rf"`[^`\n]*\b{word}\b", reference), f"{name}.{word}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere_and_its_examples_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    for extra in re.findall(r"(?:import|from) (torch|stable_baselines3)", text):
        pytest.importorskip(extra)
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, str(page), "exec"), namespace)
    for name in re.findall(r"^def (test_\w+)", text, re.MULTILINE):
        namespace[name]()
