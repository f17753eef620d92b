"""More devices and more processes give the run that one device gives."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from helpers import LAPID, PATH, ROOT, final_arrays, flags, free_port, run, tiny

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
    said = run(command, JAX_NUM_CPU_DEVICES="4", PATH=PATH).stderr
    assert "1 of 4 devices are idle" in said and "--config.train.meta_batch=4 would" in said
    assert run_folder.read_json(tmp_path / "four/results.json")["hardware"].startswith("4 ×")
    assert_close(tmp_path / "four", one_device)
    train(tiny(SHORT), back_to_step_2(tmp_path / "four", tmp_path / "resumed"))
    assert_close(tmp_path / "resumed", one_device)


def two_processes(*arguments, folders=(None, None)):
    """The exit status, output and messages of `lapid train` with each list of arguments, as one job."""
    job = {"LAPID_DISTRIBUTED": "1", "LAPID_COORDINATOR": f"127.0.0.1:{free_port()}", "LAPID_PROCESSES": "2"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [
        subprocess.Popen(
            [*LAPID, "train", *own],
            env=os.environ | job | {"LAPID_PROCESS": str(index)},
            cwd=folders[index],
            **pipes,
        )
        for index, own in enumerate(arguments)
    ]
    printed, said = zip(*(process.communicate(timeout=200) for process in processes), strict=True)
    return [process.returncode for process in processes], printed, said


def test_two_processes_stream_and_resume(one_device, tmp_path):
    folder = back_to_step_2(one_device, tmp_path / "resumed")
    statuses, printed, said = two_processes(
        *[[*flags(SHORT | {"data.placement": "stream"}), f"--workdir={folder}"]] * 2
    )
    assert statuses == [0, 0] and "".join(printed).count("accuracy:") == "".join(said).count('"step": 3') == 1
    assert run_folder.read_json(folder / "results.json")["hardware"].startswith("2 ×")
    assert_close(folder, one_device)


def test_a_refusal_ends_every_process(one_device):
    statuses, _, said = two_processes(*[[*flags(SHORT | {"seed": 1}), f"--workdir={one_device}"]] * 2)
    assert statuses == [1, 1] and "different run" in said[0] and "another process" in said[1]


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (["--workdir=other"], "was given the run folder other"),
        (["--config.seed=1"], "were given different seed"),
        ([], "at step 3, which the first process's host lacks"),
    ],
)
def test_processes_that_disagree_stop(other, reason, one_device, tmp_path):
    command = [*flags(SHORT), "--workdir=run"]
    statuses, _, said = two_processes(command, command + other, folders=(tmp_path, one_device.parent))
    assert statuses == [1, 1] and reason in said[1] and not any(tmp_path.iterdir())


def test_a_signal_before_the_loop_ends_every_process(tmp_path):
    config = tmp_path / "stopped.py"
    config.write_text("""import signal
from lapid_jax.training import session
session.check_source = lambda *arguments: signal.raise_signal(signal.SIGTERM)
def get_config():
    return {}
""")
    statuses, _, said = two_processes(*[[f"--config={config}", f"--workdir={tmp_path / 'run'}"]] * 2)
    assert statuses[0] == 143 and statuses[1] != 0 and "lapid: stopped" in said[0]


@pytest.mark.parametrize("script", ["gpu.sh", "tpu.sh", "tpu_pod.sh"])
def test_other_launchers(script, one_device, tmp_path):
    # A stand-in for gcloud, which runs the remote command here as a pod of one host.
    gcloud = tmp_path / "gcloud"
    gcloud.write_text('#!/bin/bash\nfor last; do :; done\nexec bash -c "${last#--command=}"\n')
    gcloud.chmod(0o755)
    pod = {"TPU_NAME": "pod", "TPU_ZONE": "zone", "LAPID_PROCESSES": "1", "LAPID_PROCESS": "0"}
    folder = shutil.copytree(one_device, tmp_path / "it's $a run")
    command = [LAUNCH / script, *flags(SHORT), f"--workdir={folder}"]
    done = run(
        command, PATH=f"{tmp_path}{os.pathsep}{PATH}", LAPID_COORDINATOR=f"127.0.0.1:{free_port()}", **pod
    )
    assert f"{folder} is finished already" in done.stderr


def test_scripts_pass_shellcheck():
    assert (
        run(["shellcheck", *LAUNCH.glob("*.sh"), ROOT / ".ci/run", ROOT / "tests/slurm.sh"], PATH=PATH).stdout
        == ""
    )
