"""Runs the manual's shell commands as written, in each page's order, on tiny settings and stand-in data."""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from helpers import PAGES, PATH, ROOT, python_blocks, run, write_classes

from lapid_jax import cli, run_folder
from lapid_jax.data.classes import benchmarks

SHORT = {"train.steps": 2, "train.meta_batch": 1, "rule.steps": 1, "eval.episodes": 2, "eval.val_episodes": 1}
SMALL = {"data.image_size": 16, "episode.shots": 1, "episode.queries": 1, "model.adapt": "head/*"}
QUICK_BENCHMARK = ["--cases=sinusoid-sgd", "--variants=func", "--seconds=0.01", "--set=train.meta_batch=1"]
# What each needs, how to shorten it, and what it must print.
BENCHMARKS = {
    "benchmarks/run.py": ("torch", QUICK_BENCHMARK, r"×\) func"),
    "benchmarks/differentiation.py": (
        "torchopt",
        ["--cases=implicit", "--seconds=0"],
        r"TorchOpt .* \de-0[5-9] ",
    ),
}
PRINTED = {
    "train": r"[\d.]+ ± [\d.]+",
    "evaluate": r"[\d.]+ ± [\d.]+",
    "config": r"train.steps=\d+ +# |\| `train.steps` ",
    "prepare": "test: 20 classes",
    "report": r"\| Task ",
    "predict": r"cat +[\d.]+ +(unsorted|more)/cat/|wrote 6 predictions|saved the classifier",
    "sort": "copied 6 images",
}


def commands(page):
    """Its indented lines, less usage lines and the installation, which is `.ci/run`'s part."""
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL).replace("\\\n", "")
    lines = [
        line.rpartition("&& ")[2].removeprefix(".venv/bin/") for line in re.findall(r"\n    (\S.*)", text)
    ]
    found = [line for line in lines if re.match(r"(lapid|launch/\S+|python) [^[]*$|lapid \w+$", line)]
    others = [line for line in lines if line not in found and line != "pytest -n 2"]
    # The rest are formulas, usage lines and installations. A command of a new form must not pass for one.
    assert all(re.search(r" = |^lapid \w+ \[|^pip install ", line) for line in others), others
    return found


def classes_of(*names):
    return sorted({label for name in names for labels in benchmarks()[name].values() for label in labels})


def provide(word, finished_run):
    """Writes the file or folder that a word of a command takes for granted."""
    path = Path(word.rpartition("=")[2])
    if path.exists():
        return
    match str(path):
        case "PATH":
            write_classes(path, classes_of("cifar_fs", "mini_imagenet"), count=2)
        case "CUB_200_2011.tgz":
            write_classes(Path("birds/CUB_200_2011/images"), classes_of("cub"))
            Path(shutil.make_archive("birds", "gztar", "birds")).rename(path)
        case "photos" | "many_classes":
            write_classes(path, [f"class{index}" for index in range(15)], count=6)
        case "sources":
            for seed, name in enumerate(["photos", "sketches"]):
                write_classes(path / name, [f"{name}{index}" for index in range(15)], count=6, seed=seed)
        case "labelled" | "unsorted":
            write_classes(path, ["cat", "dog"], seed=len(word) + (word[0] == "u"))
        case "more":
            write_classes(path, ["cat", "dog"], seed=20)
        case "labelled.zip":
            shutil.make_archive("labelled", "zip", write_classes(Path("packed"), ["cat", "dog"]))
        case "one_more.heic":
            shutil.copy(ROOT / "tests/fixtures/heic/orientation1.heic", path)
        case "mine.py":
            path.write_text(python_blocks(ROOT / "docs/extending.md")[0])
        case "runs/mini" | "runs/a" | "runs/b":
            shutil.copytree(finished_run, path)


def shortened(words):
    """The command with the settings that make it take seconds."""
    line = " ".join(words)
    if words[0] != "train":
        return words
    images = not re.search("sinusoid|navigation", line)
    # Pretrained weights fix the number of filters.
    changes = SHORT | (SMALL | ({} if "timm/" in line else {"model.filters": 4}) if images else {})
    if "pretrain" in line:
        del changes["rule.steps"]
    elif images:
        changes |= {"train.queries": 0, "train.folds": 1}
    return [*words, *(f"--config.{key}={value}" for key, value in changes.items())]


def run_launcher(script, arguments):
    """Lists the table, and runs its first job if it is the quick one: all go through the same code."""
    listed = run([ROOT / script, *arguments, "--quick", "--dry-run"], PATH=PATH).stdout
    folder = Path(re.search(r"--workdir=(\S+)", listed)[1])
    if "--quick" in arguments:
        report = run([ROOT / script, *arguments, "--quick", f"--only={folder.name}"], PATH=PATH).stdout
        assert folder.name in report.replace("\\", "") and (folder / run_folder.RESULTS).exists()


@pytest.mark.parametrize("page", [*filter(commands, PAGES)], ids=lambda page: page.name)
def test_a_pages_commands_run(page, finished_run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("LAPID_CACHE", str(tmp_path / "cache"))  # `lapid prepare` must not affect other tests.
    # test_formats.py tests the download itself.
    monkeypatch.setattr("lapid_jax.data.sources.download", lambda urls: Path("PATH"))
    Path("experiments").symlink_to(ROOT / "experiments")
    if page.name in ("configs.md", "data.md"):
        provide("PATH", finished_run)
    if page.name == "configs.md":
        assert cli.main(["prepare", "cifar_fs"]) == 0
    not_run = []
    for line in commands(page):
        program, *words = shlex.split(line, comments=True)
        if re.search("^lapid check|--config predict", line):
            continue  # They take minutes as written, and have tests of their own.
        if re.search("timm/|predict --support|labels.csv|pets.safetensors", line) and not os.environ.get(
            "LAPID_TEST_DOWNLOADS"
        ):
            not_run.append(f"{line} (needs LAPID_TEST_DOWNLOADS)")
            continue
        peer = BENCHMARKS[words[0]][0] if words and words[0] in BENCHMARKS else None
        if peer and not importlib.util.find_spec(peer):
            not_run.append(f"{line} (needs {peer})")
            continue
        for word in words:
            provide(word, finished_run)
        if program == "lapid":
            assert cli.main(shortened(words)) == 0, line
            assert re.search(PRINTED[words[0]], "".join(capsys.readouterr())), line
        elif peer:
            _, quick, printed = BENCHMARKS[words[0]]
            assert re.search(printed, run([sys.executable, ROOT / words[0], *quick]).stdout)
        elif program == "python":
            runpy.run_path(*words, run_name="__main__")
        else:
            run_launcher(program, words)
    if not_run:
        pytest.skip(f"the rest ran, but not: {'; '.join(not_run)}")
