"""A run ends bit for bit where an unbroken one does, whatever happens to it."""

import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import LAPID, assert_same_run, flags, run, tiny

from lapid_jax import cli, run_folder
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
    folder = shutil.copytree(finished_run, tmp_path / "run")
    files = [path for path in (folder / "checkpoints/40").rglob("*") if path.is_file()]
    for path in files if damage == "emptied" else [path for path in files if path.parent.name == "d"]:
        content = bytearray(b"" if damage == "emptied" else path.read_bytes())
        content[len(content) // 2 : len(content) // 2 + 8] = bytes(8)
        path.write_bytes(content)
    assert load_trained(folder).record["step"] == 30
    train(tiny(), folder)
    assert_same_run(folder, finished_run)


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
    folder = shutil.copytree(finished_run, tmp_path / "run")
    for changes, reason in [
        ({"seed": 1}, "seed is 0 there and 1 here"),
        ({"train.steps": 39}, "train.steps is 40"),
    ]:
        with pytest.raises(UserError, match=reason):
            train(tiny(changes), folder)
    with run_folder.locked(folder), pytest.raises(UserError, match="another process"):
        train(tiny(), folder)
    assert train(tiny(), folder) == run_folder.read_json(finished_run / "results.json")
    assert_same_run(folder, finished_run)
    assert train(tiny({"train.steps": 50}), folder)["trained_steps"] == 50
    assert run_folder.read_metrics(folder)[:-2] == run_folder.read_metrics(finished_run)
    shutil.rmtree(folder / "checkpoints")
    with pytest.raises(UserError, match="no readable checkpoint"):
        train(tiny({"train.steps": 50}), folder)
    (folder / "config.json").unlink()
    with pytest.raises(UserError, match=r"no config\.json"):
        train(tiny(), folder)


def test_a_truncated_checkpoint_takes_one_line(finished_run, tmp_path):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    largest = max(folder.glob("checkpoints/40/ocdbt.process_0/d/*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:1000])
    said = run([*LAPID, "export", folder, tmp_path / "model.safetensors"]).stderr.splitlines()
    assert len(said) == 2 and "damaged checkpoint" in said[0] and "at step 30" in said[1]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("results.json", b"{}"),
        ("results.json", b'{"accuracy": 0.'),
        ("results.json", b"[1]"),
        ("inspection.npz", b"junk"),
        ("inspection.npz", b""),
    ],
)
def test_a_damaged_result_is_named_and_made_again(name, content, finished_run, tmp_path, capsys):
    folder = shutil.copytree(finished_run, tmp_path / "run")
    (folder / name).write_bytes(content)
    assert cli.main(["report", str(folder)]) == (name == "results.json")
    assert f"{name} is damaged" in capsys.readouterr().err
    assert train(tiny(), folder) == run_folder.read_json(finished_run / "results.json")
    assert_same_run(folder, finished_run)
    np.testing.assert_equal(run_folder.read_inspection(folder), run_folder.read_inspection(finished_run))
