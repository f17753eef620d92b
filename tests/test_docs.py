import doctest
import importlib
import re

import pytest
from helpers import ROOT, write_classes

BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
}


@pytest.mark.parametrize("block", BLOCKS)
def test_examples_run_and_their_assertions_hold(block, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if block.startswith("predict"):
        write_classes(tmp_path / "examples", ["cat", "dog"])
        write_classes(tmp_path / "unsorted", ["holiday"])
        (tmp_path / "runs").mkdir()
        (tmp_path / "runs/folder").symlink_to(request.getfixturevalue("finished_run"))
    assert re.search(r"assert |check\(", BLOCKS[block])
    exec(BLOCKS[block], {})


@pytest.mark.parametrize("module", ["controller", "inner_loop", "control", "config", "spectra"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"lapid_jax.{module}"))
    assert attempted and not failed
