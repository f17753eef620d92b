import doctest
import importlib
import inspect
import operator
import re
import runpy
import shlex

import pytest
from helpers import ROOT, write_classes

from lapid_jax import cli
from lapid_jax.config import load_config
from lapid_jax.problems.adaptation import make_rule

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {
    f"{page.name}-{number}": code
    for page in PAGES
    for number, code in enumerate(
        re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    )
}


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
def test_commands_parse_and_their_configs_build(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiments").symlink_to(ROOT / "experiments")
    (tmp_path / "mine.py").write_text(BLOCKS["extending.md-0"])
    monkeypatch.setattr("lapid_jax.training.train", lambda config, workdir: make_rule(config))
    monkeypatch.setattr(cli, "_print_results", lambda results: None)
    text = re.sub(r"launch/(table\w+|modgrad)\.sh", r"lapid reproduce \1", page.read_text("utf-8"))
    for line in re.findall(r"^    lapid ([^[\n]*)$", text.replace("\\\n", ""), re.MULTILINE):
        arguments = shlex.split(line, comments=True)
        if arguments[0] in ("train", "reproduce"):
            assert cli.main(arguments + ["--dry-run"] * (arguments[0] == "reproduce")) == 0, line
        else:
            rest, changes = cli._split_keys(arguments)
            _, unknown = cli._parser().parse_known_args(rest)
            assert not any(word.startswith("-") for word in unknown) and load_config(changes=changes), line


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


def test_the_results_page_is_what_the_committed_results_give():
    script = runpy.run_path(str(ROOT / "experiments/page.py"))
    assert script["current_page"]() == script["PAGE"].read_text("utf-8")
