"""A run ends bit for bit where an unbroken one does, whatever happens to it."""

import shutil
import signal
import subprocess
import sys

import pytest
from helpers import assert_same_run, flags, tiny

from lapid_jax import run_folder
from lapid_jax.errors import UserError
from lapid_jax.training import checkpoints, load_trained, train

# Sends itself a signal just before the nth call of a function, which makes "any moment" repeatable.
VICTIM = """
import os, pathlib, sys
from lapid_jax import cli
from lapid_jax.training import journal
owner, name = {"log": (journal, "append"), "checkpoint": (pathlib.Path, "rename")}[sys.argv[1]]
original, calls = getattr(owner, name), []
def sabotaged(first, *rest):
    if owner is journal or first.name == "new":
        calls.append(1)
        if len(calls) == (2 if owner is journal else 3):
            os.kill(os.getpid(), int(sys.argv[2]))
    return original(first, *rest)
setattr(owner, name, sabotaged)
sys.exit(cli.main(sys.argv[3:]))
"""


@pytest.mark.parametrize(
    ("moment", "number", "status", "saved"),
    [
        ("log", signal.SIGTERM, 143, 15),
        ("log", signal.SIGINT, 130, 15),
        ("checkpoint", signal.SIGKILL, -9, 20),
    ],
)
def test_signals(moment, number, status, saved, finished_run, tmp_path):
    command = [
        sys.executable,
        "-c",
        VICTIM,
        moment,
        str(int(number)),
        "train",
        *flags(),
        f"--workdir={tmp_path}",
    ]
    stopped = subprocess.run(command, capture_output=True, text=True)
    assert stopped.returncode == status and "Traceback" not in stopped.stderr
    assert load_trained(tmp_path).record["step"] == saved
    with (tmp_path / "metrics.jsonl").open("a") as log:
        log.write('{"step": 3')
    train(tiny(), tmp_path)
    assert_same_run(tmp_path, finished_run)


@pytest.mark.parametrize("damage", ["flipped", "emptied"])
def test_a_damaged_newest_checkpoint(damage, finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    files = [path for path in (run / "checkpoints/40").rglob("*") if path.is_file()]
    for path in files if damage == "emptied" else [path for path in files if path.parent.name == "d"]:
        content = bytearray(b"" if damage == "emptied" else path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 8] = bytes(8)
        path.write_bytes(content)
    assert load_trained(run).record["step"] == 30
    train(tiny(), run)
    assert_same_run(run, finished_run)


def test_a_full_disk_and_checkpoints_by_time(finished_run, tmp_path, monkeypatch):
    checkpointer, saves = checkpoints._checkpointer, []

    class FullDisk:
        def save(self, path, content):
            saves.append(path)
            checkpointer().save(path, content)
            if len(saves) == 2:
                raise OSError(28, "No space left on device")

    with monkeypatch.context() as patched, pytest.raises(UserError, match="No space left"):
        patched.setattr(checkpoints, "_checkpointer", FullDisk)
        train(tiny({"train.checkpoint_seconds": 0}), tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["1"]
    train(tiny(), tmp_path)
    assert_same_run(tmp_path, finished_run)


def test_a_run_is_never_overwritten_but_may_go_on(finished_run, tmp_path):
    run = shutil.copytree(finished_run, tmp_path / "run")
    for changes, reason in [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"train.steps": 39}, "train.steps is 40"),
    ]:
        with pytest.raises(UserError, match=reason):
            train(tiny(changes), run)
    with run_folder.locked(run), pytest.raises(UserError, match="another process"):
        train(tiny(), run)
    assert train(tiny(), run) == run_folder.read_json(finished_run / "results.json")
    assert_same_run(run, finished_run)
    assert train(tiny({"train.steps": 50}), run)["trained_steps"] == 50
    assert run_folder.read_metrics(run)[:-2] == run_folder.read_metrics(finished_run)
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="no readable checkpoint"):
        train(tiny({"train.steps": 50}), run)
    (run / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        train(tiny(), run)
