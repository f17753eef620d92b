import contextlib
import importlib.metadata
import os
import tempfile

import pytest

# The tests spend their time compiling, not running. Set before JAX starts, and inherited by subprocesses.
os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
# This halves the compiling, but later versions refuse the flag.
if importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
os.environ["JAX_PLATFORMS"] = os.environ.get("JAX_PLATFORMS") or "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "1"
os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
# The download client overflows on opening a connection with a limit of over 24 days.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="lapid-tests-")
    os.environ["LAPID_CACHE"] = _cache.name


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    from lapid_jax.training import runtime

    runtime.start()


@pytest.fixture
def float64():
    import jax

    with jax.enable_x64(True):
        yield


@pytest.fixture(scope="session")
def finished_run(tmp_path_factory):
    """A tiny trained run. Tests that write to it must copy it first."""
    from helpers import tiny

    from lapid_jax.training import train

    folder = tmp_path_factory.mktemp("finished") / "run"
    train(tiny(), folder)
    return folder


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure that a report draws, by the figure's name."""
    from lapid_jax.report import figures

    axes, panels = {}, figures.panels

    @contextlib.contextmanager
    def recording(path, *layout):
        with panels(path, *layout) as axes[path.stem]:
            yield axes[path.stem]

    monkeypatch.setattr(figures, "panels", recording)
    return axes


@pytest.fixture(autouse=True)
def tables_as_shipped():
    """A config file adds its pieces for the rest of the process."""
    from lapid_jax import extend

    tables = [table for name in extend.__all__ if isinstance(table := getattr(extend, name), dict)]
    before = [dict(table) for table in tables]
    yield
    for table, entries in zip(tables, before, strict=True):
        table.clear()
        table.update(entries)
