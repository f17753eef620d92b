"""More devices and more processes give the run that one device gives."""

import os
import shutil
import socket
import subprocess

import numpy as np
import pytest
from helpers import LAPID, PATH, ROOT, final_arrays, flags, run, tiny

from lapid_jax import run_folder
from lapid_jax.training import train

LAUNCH = ROOT / "launch"
# Few steps, since Adam amplifies rounding. Three tasks and 51 episodes divide among neither 2 nor 4 devices.
SHORT = {"train.steps": 3, "train.checkpoint_every": 2}


@pytest.fixture(scope="module")
def one_device(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one") / "run"
    train(tiny(SHORT), folder)
    return folder


def assert_close(folder, reference):
    arrays = final_arrays(folder)
    for name, array in final_arrays(reference).items():
        np.testing.assert_allclose(arrays[name], array, rtol=1e-3, atol=3e-5, err_msg=name)
    ours, theirs = (run_folder.read_json(f / "results.json") for f in (folder, reference))
    assert ours["episodes"] == 51 and ours["pixel_nearest_neighbour"] == theirs["pixel_nearest_neighbour"]
    np.testing.assert_allclose(ours["per_step"], theirs["per_step"], atol=0.007)
    assert len(run_folder.read_metrics(folder)) == 1


def back_to_step_2(folder, copy):
    shutil.copytree(folder, copy)
    shutil.rmtree(copy / "checkpoints/3")
    return copy


def test_four_devices_and_resuming_on_one(one_device, tmp_path):
    command = [LAUNCH / "gpus.sh", *flags(SHORT), f"--workdir={tmp_path / 'four'}"]
    run(command, JAX_NUM_CPU_DEVICES="4", PATH=PATH)
    assert run_folder.read_json(tmp_path / "four/results.json")["hardware"].startswith("4 ×")
    assert_close(tmp_path / "four", one_device)
    train(tiny(SHORT), back_to_step_2(tmp_path / "four", tmp_path / "resumed"))
    assert_close(tmp_path / "resumed", one_device)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def test_two_processes_under_slurm_stream_and_resume(one_device, tmp_path):
    # A stand-in for Slurm's srun: two tasks on this machine.
    srun = tmp_path / "srun"
    srun.write_text("""#!/bin/sh
while [ "${1#-}" != "$1" ]; do shift; done
export SLURM_JOB_ID=1 SLURM_STEP_NODELIST=127.0.0.1 SLURM_NTASKS=2 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=2
SLURM_PROCID=1 "$@" & other=$!
SLURM_PROCID=0 "$@" && wait $other
""")
    srun.chmod(0o755)
    for folder in (tmp_path / "fresh", back_to_step_2(one_device, tmp_path / "resumed")):
        command = [LAUNCH / "slurm.sh", *flags(SHORT | {"data.placement": "stream"}), f"--workdir={folder}"]
        done = run(
            command, PATH=f"{tmp_path}{os.pathsep}{PATH}", LAPID_COORDINATOR=f"127.0.0.1:{free_port()}"
        )
        assert done.stdout.count("accuracy:") == done.stderr.count('"step": 3') == 1
        assert run_folder.read_json(folder / "results.json")["hardware"].startswith("2 ×")
        assert_close(folder, one_device)


def test_a_refusal_ends_every_process(one_device):
    shared = os.environ | {
        "LAPID_DISTRIBUTED": "1",
        "LAPID_COORDINATOR": f"127.0.0.1:{free_port()}",
        "LAPID_PROCESSES": "2",
    }
    command = [*LAPID, "train", *flags(SHORT | {"seed": 1}), f"--workdir={one_device}"]
    processes = [
        subprocess.Popen(command, env=shared | {"LAPID_PROCESS": n}, stderr=subprocess.PIPE, text=True)
        for n in "01"
    ]
    errors = [process.communicate(timeout=120)[1] for process in processes]
    assert "different run" in errors[0] and "another process" in errors[1]
    assert [process.returncode for process in processes] == [1, 1]


@pytest.mark.parametrize("script", ["gpu.sh", "tpu.sh", "tpu_pod.sh"])
def test_other_launchers(script, one_device, tmp_path):
    # A stand-in for gcloud, which runs the remote command here as a pod of one host.
    gcloud = tmp_path / "gcloud"
    gcloud.write_text('#!/bin/bash\nfor last; do :; done\nexec bash -c "${last#--command=}"\n')
    gcloud.chmod(0o755)
    pod = {"TPU_NAME": "pod", "TPU_ZONE": "zone", "LAPID_PROCESSES": "1", "LAPID_PROCESS": "0"}
    folder = back_to_step_2(one_device, tmp_path / "it's $a run")
    command = [LAUNCH / script, *flags(SHORT), f"--workdir={folder}"]
    run(command, PATH=f"{tmp_path}{os.pathsep}{PATH}", LAPID_COORDINATOR=f"127.0.0.1:{free_port()}", **pod)
    assert_close(folder, one_device)


def test_scripts_pass_shellcheck():
    assert run(["shellcheck", *LAUNCH.glob("*.sh"), ROOT / ".ci/run"], PATH=PATH).stdout == ""
