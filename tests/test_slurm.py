"""`launch/slurm.sh` under a real Slurm: every way in which a job is stopped saves the run, and it resumes."""

import os
import re
import shutil
import subprocess
import time

import pytest
from helpers import PATH, ROOT, flags, free_port, run

from lapid_jax import run_folder
from lapid_jax.training import checkpoints

pytestmark = pytest.mark.skipif(
    os.getuid() != 0 or not shutil.which("slurmctld"), reason="it needs root, and Debian's slurm-wlm"
)
# It never reaches a checkpoint of its own accord.
ENDLESS = dict.fromkeys(("train.steps", "train.validate_every", "train.checkpoint_every"), 10**8)
ENDLESS |= {"train.checkpoint_seconds": 10**6, "train.log_every": 20, "model.adapt": "head/*"}


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.5)
    return found


@pytest.fixture
def slurm(tmp_path_factory):
    """Runs one of its commands."""
    folder = tmp_path_factory.mktemp("slurm")
    environment = {"SLURM_CONF": str(folder / "slurm.conf"), "LAPID_COORDINATOR": f"127.0.0.1:{free_port()}"}
    # Several processes have no cache by default. On one host they can share one, and each start is then quick.
    environment |= {"PATH": PATH, "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled")}

    def command(*words):
        return run(words, **environment).stdout.strip()

    with subprocess.Popen([ROOT / "tests/slurm.sh", folder, free_port(), free_port()]) as daemons:
        try:
            eventually((folder / "node.pid").exists, 30)
            eventually(lambda: command("sinfo", "--noheader", "--format=%t") == "idle", 60)
            yield command
            command("scancel", "--signal=KILL", "--user=root")
        finally:
            daemons.terminate()


def test_requeue_the_time_limit_and_scancel(slurm, tmp_path):
    folder, output, saved = tmp_path / "run", tmp_path / "output", [0]

    def submit():
        options = ["--parsable", "--ntasks-per-node=2", "--time=60", f"--output={output}"]
        return slurm("sbatch", *options, ROOT / "launch/slurm.sh", *flags(ENDLESS), f"--workdir={folder}")

    def stop(job, *command):
        eventually(lambda: any(line["step"] > saved[-1] for line in run_folder.read_metrics(folder)))
        slurm(*command)
        eventually(lambda: not slurm("squeue", "--noheader", "--states=R,CG", f"--jobs={job}"))
        step = checkpoints.load_newest(folder / "checkpoints").record["step"]
        assert step > saved[-1] and f"stopped and saved at step {step};" in output.read_text()
        saved.append(step)

    job = submit()
    stop(job, "scontrol", "requeuehold", job)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now")
    slurm("scontrol", "release", job)
    stop(job, "scontrol", "update", f"JobId={job}", "TimeLimit=2")
    job = submit()
    stop(job, "scancel", job)
    assert {int(step) for step in re.findall(r"is at step (\d+)", output.read_text())} == set(saved[1:3])
    assert [line["step"] for line in run_folder.read_metrics(folder)] == [*range(20, saved[-1] + 1, 20)]
