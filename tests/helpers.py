import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from lapid_jax import run_folder
from lapid_jax.config import load_config, override
from lapid_jax.data.sources import Division, source_of
from lapid_jax.training import checkpoints

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
# Class means give even a barely trained network a score well above chance.
HEAD = {"model.head": "cosine"}
TINY = {
    "data.image_size": 16,
    "model.filters": 8,
    "episode.ways": 3,
    "episode.queries": 2,
    "rule.steps": 2,
    "train.steps": 40,
    "train.meta_batch": 3,
    "train.log_every": 5,
    "train.validate_every": 20,
    "train.checkpoint_every": 10,
    "eval.episodes": 51,
    "eval.val_episodes": 7,
}
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
LAPID = [sys.executable, "-m", "lapid_jax"]
downloads = pytest.mark.skipif(
    not os.environ.get("LAPID_TEST_DOWNLOADS"), reason="LAPID_TEST_DOWNLOADS is not set"
)


def tiny(changes=None, presets=(), name="glyphs"):
    """Those presets over the config's own, at a size that compiles in seconds."""
    return override(load_config(name, HEAD), TINY | (changes or {}), presets)


def source(name, path=""):
    return source_of(load_config(changes={"data.name": name} | ({"data.path": path} if path else {})))


def open_data(name, path, shape, split_seed=0, ways=5):
    return source(name, path).open(shape, Division(split_seed, ways))


def flags(changes=None):
    return [f"--config.{key}={value}" for key, value in (HEAD | TINY | (changes or {})).items()]


def run(command, **environment):
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def final_arrays(folder):
    return checkpoints.load_newest(folder / "checkpoints").arrays


def log_without_times(folder):
    return [line | {"elapsed_seconds": 0} for line in run_folder.read_metrics(folder)]


def assert_same_run(folder, reference):
    """Bit for bit: weights, optimizer, log and score."""
    np.testing.assert_equal(final_arrays(folder), final_arrays(reference))
    assert log_without_times(folder) == log_without_times(reference)
    ours, theirs = (run_folder.read_json(f / "results.json") for f in (folder, reference))
    assert (ours["per_step"], ours["chosen"]) == (theirs["per_step"], theirs["chosen"])


def picture(seed, size=16):
    """Smooth colours, so that lossy formats stay close."""
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC)


def write_classes(folder, names, count=3, size=16, seed=0):
    """Each class is one picture under a little noise."""
    random = np.random.default_rng(seed)
    for label, name in enumerate(names):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            pixels = np.asarray(picture(label, size)) + random.normal(0, 5, (size, size, 3))
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / name / f"{label}_{index}.png")
    return folder
