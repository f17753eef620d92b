"""What can be known of accelerators and clusters on a machine that has neither."""

import errno
import fcntl
import re
import sys
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import run, tiny
from jax.flatten_util import ravel_pytree

from lapid_jax import backend, cli, locks, memory, run_folder
from lapid_jax.config import NAMED, load_config
from lapid_jax.data import domains
from lapid_jax.data.classes import SPLITS
from lapid_jax.data.sources import Source
from lapid_jax.data.store import Split
from lapid_jax.errors import UserError
from lapid_jax.problems import PROBLEMS
from lapid_jax.training import plan, progress, runtime
from lapid_jax.training.feed import Feed
from lapid_jax.training.step import compile_steps

PLATFORMS = {"gpu": "cuda", "tpu": "tpu"}


def lowered(function, platform, precision, *arguments):
    with backend.using(backend.BACKENDS["accelerator"]), backend.at_precision(platform, precision):
        return function.trace(*arguments).lower(lowering_platforms=(PLATFORMS[platform],)).as_text()


def test_recomputed_steps_have_the_same_gradient_however_they_are_computed():
    def gradient(name, changes):
        with backend.using(name):
            problem = PROBLEMS["classification"](tiny({"rule.steps": 5, "rule.name": "sgd"} | changes))
            tasks = problem.tasks["train"]

            def of_key(key):
                task = tasks.load(jnp.asarray(tasks.store), tasks.draw(key))
                return ravel_pytree(jax.grad(lambda w: problem.loss(w, task, 0.0)[0])(problem.init(key)))[0]

            return jax.jit(of_key)(jax.random.key(0))

    plain = gradient("cpu", {})
    for name in backend.BACKENDS:
        found = gradient(name, {"rule.remat": "always", "model.convolution": "lax"})
        assert np.linalg.norm(found - plain) < 1e-2 * np.linalg.norm(plain), name


def test_the_check_writes_one_file(tmp_path):
    output = tmp_path / "check.json"
    assert cli.main(["check", "--quick", f"--output={output}"]) == 0
    found = run_folder.read_json(output)
    assert (
        found["agreement"]["relative_error"]["float32"] < 2e-3 and found["resuming"]["relative_distance"] == 0
    )
    assert list(found["timings"]["step_ms"]) == ["usual", "model.convolution=lax"]
    assert found["training"]["computed"]["precision"] == "float32" and str(tmp_path) not in output.read_text()
    output.write_text("mine")
    assert cli.main(["check", f"--output={output}"]) == 1 and output.read_text() == "mine"


def test_a_gpu_with_no_plugin_names_the_extra(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(runtime, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setitem(sys.modules, "jax_plugins", None)
    monkeypatch.setitem(sys.modules, "libtpu", None)
    usual = jax.config.jax_platforms
    try:
        for platform in ("cuda", "tpu"):
            jax.config.update("jax_platforms", f"{platform},cpu")
            with pytest.raises(UserError, match=rf"lapid_jax\[{platform}\]"):
                runtime.start()
        jax.config.update("jax_platforms", None)
        runtime.start()
        runtime.start()
    finally:
        jax.config.update("jax_platforms", usual)
    assert caplog.text.count("lapid_jax[cuda]") == 1


@pytest.mark.parametrize("statistics", [None, {}, {"bytes_in_use": 1}])
def test_an_accelerator_need_not_report_its_memory(statistics, monkeypatch):
    monkeypatch.setattr(jax, "local_devices", lambda: [SimpleNamespace(memory_stats=lambda: statistics)])
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert memory.device_bytes() > 2**60 and runtime.peak_memory_mb() > 0


def test_without_flock_a_live_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path, monkeypatch):
    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    lease = tmp_path / ".lock.lease"
    with run_folder.locked(tmp_path):
        left_behind = lease.read_bytes()
        second = f"""if True:
            import filelock
            try:
                filelock.SoftFileLease({str(lease)!r}, lease_duration=2.0).acquire(timeout=3)
            except filelock.Timeout:
                print("refused")"""
        assert run([sys.executable, "-c", second]).stdout == "refused\n"
    # Its process number is in use, as it may be for a job on another host.
    lease.write_bytes(left_behind)
    with run_folder.locked(tmp_path):
        assert lease.read_bytes() != left_behind


def test_a_long_run_takes_the_way_that_it_timed_fastest(monkeypatch):
    config = load_config("glyphs", {"backend": "accelerator", "train.steps": 10**7})

    def uncompiled(config, problem, progress):
        feed = Feed(problem.tasks["train"], jax.random.key(0), 4, config.train.task_slice, "auto")
        return plan.Plan(problem, feed, {}, None, plan._computed(config, problem, feed))

    def seconds(planned, progress):
        return 1 + (planned.feed.at_once == 1) - 0.5 * (planned.computed["model.convolution"] == "matmul")

    monkeypatch.setattr(plan, "fitting_plan", uncompiled)
    monkeypatch.setattr(plan, "step_seconds", seconds)
    with backend.using("accelerator"):
        start = SimpleNamespace(record={"step": 0, "seen": {}})
        chosen = plan.plan(config, PROBLEMS["classification"](config), start).computed
    assert (chosen["model.convolution"], chosen["train.task_slice"]) == ("matmul", 4)


@pytest.mark.parametrize(
    ("platform", "precision", "asked"),
    [
        ("gpu", "auto", "precision = [HIGH, HIGH]"),
        ("gpu", "float32", "precision = [HIGHEST, HIGHEST]"),
        ("gpu", "bfloat16", "lhs_precision_type = bf16"),
        ("tpu", "auto", "precision = [DEFAULT, DEFAULT]"),
        ("tpu", "float32", "precision = [HIGHEST, HIGHEST]"),
        ("tpu", "tensorfloat32", "precision = [HIGHEST, HIGHEST]"),
    ],
)
def test_a_precision_is_what_its_name_says(platform, precision, asked):
    assert asked in lowered(jax.jit(lambda x: x @ x), platform, precision, np.eye(2))


class Blank(Source):
    def open(self, shape, division):
        images = np.zeros((800, shape.size, shape.size, shape.channels), np.uint8)
        starts, counts = np.arange(0, 800, 40), np.full(20, 40)
        return {
            name: Split(images, [f"{name}{n}" for n in starts], starts, counts, "", images) for name in SPLITS
        }


def blank_pool(paths, shape, encode):
    counts = np.full((1, domains.MAX_CLASSES), 2)
    width = sum(encode.func.groups.values())
    return domains.Pool(np.zeros((2, 4, width), np.float16), 0 * counts, counts, "")


@pytest.mark.parametrize("name", NAMED)
def test_every_config_lowers_for_cuda_and_tpu(name, monkeypatch, tmp_path):
    """At its own size, with blanks in place of its data and pretrained weights."""
    config = load_config(name)
    monkeypatch.setattr(sys.modules["lapid_jax.problems.classification"], "source_of", lambda config: Blank())
    if config.problem == "features":
        kind = "resnet18" if "resnet" in name else "dinov2_small"
        network = SimpleNamespace(backbone=kind, revision="", weights={})
        monkeypatch.setattr(
            sys.modules["lapid_jax.problems.features"], "load_pretrained", lambda name: network
        )
        monkeypatch.setattr(domains, "pool", blank_pool)
        for domain in "abc":
            (tmp_path / domain).mkdir()
        config = load_config(name, {"data.path": tmp_path, "data.validation": "a", "data.test": "b"})
    with backend.using(backend.BACKENDS["accelerator"]), backend.at_precision("gpu", "auto"):
        problem, key = PROBLEMS[config.problem](config), jax.random.key(0)
        outer = plan.outer_optimizer(config, problem)
        state, fixed = jax.eval_shape(lambda key: progress._begin(config, problem, outer, key), key)
        feed = Feed(problem.tasks["train"], key, config.train.meta_batch, 0, "device")
        traced = compile_steps(outer, feed).trace(state, feed.stage(0), fixed, 0)
        for platform in PLATFORMS.values():
            program = traced.lower(lowering_platforms=(platform,)).as_text()
            assert "stablehlo.dot_general" in program and not re.search("lapack|xf64>|callback", program)
            assert "inlineable" not in program  # The CPU's fences.
