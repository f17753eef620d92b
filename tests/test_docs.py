import doctest
import importlib
import inspect
import operator
import re
import runpy

import pytest
from helpers import PAGES, ROOT, python_blocks, write_classes

from lapid_jax.presets import PRESETS
from lapid_jax.report import keys

BLOCKS = {f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(python_blocks(page))}


@pytest.mark.parametrize("block", BLOCKS)
def test_examples_run_and_their_assertions_hold(block, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    if block.startswith("predict"):
        write_classes(tmp_path / "labelled", ["cat", "dog"])
        write_classes(tmp_path / "unsorted", ["holiday"])
        (tmp_path / "runs").mkdir()
        (tmp_path / "runs/folder").symlink_to(request.getfixturevalue("finished_run"))
    assert re.search(r"assert |check\(", BLOCKS[block])
    exec(BLOCKS[block], {"__name__": "__main__"})


@pytest.mark.parametrize("module", ["controller", "inner_loop", "control", "config", "spectra"])
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(f"lapid_jax.{module}"))
    assert attempted and not failed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_api_page_lists_every_export_with_its_arguments():
    for section in (ROOT / "docs/api.md").read_text("utf-8").split("\n## `")[1:]:
        module = importlib.import_module(section.partition("`")[0])
        cells = " ".join(re.findall(r"^\| (`.*?) \|", section, re.MULTILINE))
        listed = dict(re.findall(r"`([\w.]+)(?:\((.*?)\))?`", cells))
        exported = {
            name for name in getattr(module, "__all__", ()) if not inspect.ismodule(getattr(module, name))
        }
        assert listed and exported <= set(listed)
        for name, arguments in listed.items():
            value = operator.attrgetter(name)(module)
            assert not arguments or arguments == ", ".join(inspect.signature(value).parameters), name


def test_the_keys_page_is_what_the_declarations_give():
    assert keys.reference() in (ROOT / "docs/keys.md").read_text("utf-8"), "run python experiments/page.py"


def test_the_configs_page_names_every_preset():
    assert set(PRESETS) <= set(re.findall(r"`([\w+]+)`", (ROOT / "docs/configs.md").read_text("utf-8")))


def test_the_results_page_is_what_the_committed_results_give():
    script = runpy.run_path(str(ROOT / "experiments/page.py"))
    assert script["current_page"]() == script["PAGE"].read_text("utf-8")
