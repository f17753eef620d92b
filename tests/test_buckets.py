"""Runs in `gs://`, against an emulator on loopback."""

import shutil

import pytest
from gcp_storage_emulator.server import create_server
from helpers import assert_same_run, flags, free_port, tiny, write_classes

from lapid_jax import bucket, cli, run_folder
from lapid_jax.errors import UserError
from lapid_jax.training import evaluate, journal, load_trained, train

URL = "gs://bucket/runs/a"


@pytest.fixture(autouse=True)
def emulator(monkeypatch, tmp_path):
    port = free_port()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"http://127.0.0.1:{port}")
    monkeypatch.chdir(tmp_path)
    with create_server("127.0.0.1", int(port), in_memory=True, default_bucket="bucket"):
        yield


def upload(folder, url=URL):
    with bucket.opened(url) as copy:
        shutil.copytree(folder, copy.path, dirs_exist_ok=True)
        copy.send()


def test_a_run_outlives_its_host(finished_run, tmp_path, monkeypatch, capsys):
    append = journal.append

    def until_the_host_is_lost(folder, line):
        if line["step"] == 35:
            raise SystemExit
        append(folder, line)

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(bucket, "_PAUSE_SECONDS", 0)
        patched.setattr(journal, "append", until_the_host_is_lost)
        cli.main(["train", *flags(), f"--workdir={URL}"])
    assert load_trained(URL).record["step"] == 30
    assert cli.main(["train", f"--config={URL}/config.json"]) == 0
    assert f"{URL} is at step 30" in capsys.readouterr().err and not any(tmp_path.iterdir())
    with bucket.opened(URL) as copy:
        assert_same_run(copy.path, finished_run)
        assert sorted(path.name for path in (copy.path / "checkpoints").iterdir()) == ["30", "40"]


def test_other_commands_read_it(finished_run, tmp_path, capsys):
    upload(finished_run)
    upload(write_classes(tmp_path / "support", ["cat", "dog"]), f"{URL}b")
    scored = evaluate(URL, {"eval.episodes": 5})
    with bucket.opened(URL) as copy:
        (stored,) = (copy.path / "evaluations").iterdir()
        assert run_folder.read_json(stored) == scored and not list(copy.path.rglob("*.png"))
    write_classes(tmp_path / "queries", ["cat"], seed=1)
    assert cli.main(["predict", URL, "--support=support", "queries"]) == 0
    assert capsys.readouterr().out.count("\ncat ") == 3
    with pytest.raises(UserError, match=f"{URL} holds a different run"):
        train(tiny({"seed": 1}), URL)
    with pytest.raises(UserError, match="gs://bucket/none does not exist"):
        load_trained("gs://bucket/none")
    with pytest.raises(UserError, match="cannot use gs://typo/run"):
        train(tiny(), "gs://typo/run")


def test_a_job_that_takes_over_leaves_only_its_own_checkpoints():
    def save(job, step):
        (job.path / "checkpoints").mkdir(parents=True, exist_ok=True)
        (job.path / "checkpoints" / step).write_text(step)

    with bucket.opened(URL) as earlier:
        save(earlier, "1")
        earlier.send()
        with bucket.opened(URL) as later:
            (earlier.path / "checkpoints/1").unlink()
            save(earlier, "2")
            earlier.send()
            later.claim()
            later.send()
    with bucket.opened(URL) as copy:
        assert [path.name for path in copy.path.glob("*/*")] == ["1"]


def test_the_earlier_of_two_jobs_stops_and_stores_nothing():
    with bucket.opened(URL) as earlier, bucket.opened(URL) as later:
        for job, content in ((earlier, "earlier"), (later, "later")):
            job.claim()
            job.path.mkdir()
            (job.path / "log").write_text(content)
        later.send()
        with pytest.raises(UserError, match="has taken over"):
            earlier.send()
    with bucket.opened(URL) as copy:
        assert (copy.path / "log").read_text() == "later"
