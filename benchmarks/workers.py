"""One measurement in a fresh process, so that its memory and compile time are its own."""

import json
import os
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from cases import CASES, Images

SECONDS = 2.5


def timed(function):
    """The first call's time, and the median of later ones over a few seconds."""
    times = []
    while len(times) < 2 or sum(times[1:]) < SECONDS:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return times[0], statistics.median(times[1:])


def problem_of(case, changes):
    from lapid_jax.config import load_config
    from lapid_jax.problems import PROBLEMS

    config = load_config(case.config, case.changes() | changes)
    return config, PROBLEMS[config.problem](config)


def ours_training(case, changes, steps):
    """`lapid train` itself, with an empty compilation cache, timed by its log and then stopped."""
    from lapid_jax import run_folder
    from lapid_jax.training.trained import load_trained

    problem_of(case, changes)  # Draws the glyphs beforehand.
    settings = (
        case.changes()
        | changes
        | {"train.steps": 10**6, "train.log_every": steps, "train.validate_every": 10**6}
    )
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        command = [sys.executable, "-m", "lapid_jax", "train", f"--config={case.config}", f"--workdir={run}"]
        command += [f"--config.{key}={value}" for key, value in settings.items()]
        started, first_line = time.perf_counter(), None
        with subprocess.Popen(command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": scratch}) as process:
            while len(log := run_folder.read_metrics(run)) < 2:
                first_line = first_line or (log and time.perf_counter() - started)
                if process.poll() is not None:
                    raise SystemExit("lapid train failed")
                time.sleep(0.1)
            process.send_signal(signal.SIGTERM)
        step = (log[1]["elapsed_seconds"] - log[0]["elapsed_seconds"]) / steps
        return {
            "step": step,
            "start": first_line - steps * step,
            "memory": load_trained(run).record["peak_memory_mb"],
        }


def ours_evaluation(case, changes, steps):
    """The scorer of `lapid evaluate`, with its sampling, per-step scores and nearest-neighbour reference."""
    import jax

    from lapid_jax.training import runtime
    from lapid_jax.training.scoring import Scorer

    runtime.start(case.tasks)
    config, problem = problem_of(case, changes)
    weights, episodes = jax.device_get(jax.jit(problem.init)(jax.random.key(0))), steps * case.tasks
    with runtime.precision(config.precision):
        scorer = Scorer(problem, config, "test", every_step=True)
        scorer([weights], case.tasks)
        return {"episode": timed(lambda: scorer([weights], episodes))[1] / episodes}


def torch_setup(case, changes, variant, device):
    from lapid_jax.config import load_config

    weights, config = (
        dict(np.load(os.environ["BENCHMARK_WEIGHTS"])),
        load_config(case.config, case.changes() | changes),
    )
    return case.learner(weights, config, variant, device), case.torch_tasks(device)


def pytorch(case, changes, variant):
    """Its tasks are ready on the device, so it pays nothing for sampling or logging."""
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = (
        changes["precision"] != "float32"
    )
    learner, tasks = torch_setup(case, changes, variant, device)
    if variant == "compile":  # Compiling from two threads at once is not safe.
        started = time.perf_counter()
        learner.train_step(tasks[:1])
        start = time.perf_counter() - started
    first, step = timed(lambda: learner.train_step(tasks))
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss * 1024
    result = {"step": step, "start": start if variant == "compile" else first, "memory": memory // 10**6}
    if isinstance(case, Images) and case.order == 2:
        if variant == "compile":
            learner.evaluate(tasks[:1])
        result["episode"] = timed(lambda: learner.evaluate(tasks))[1] / case.tasks
    return result


def prepare(case, changes, unused):
    """Saves the initial weights for PyTorch, and counts a step's operations with direct convolution."""
    import jax
    from torch.utils.flop_counter import FlopCounterMode

    from lapid_jax.training.checkpoints import named_arrays

    weights = jax.jit(problem_of(case, changes)[1].init)(jax.random.key(0))
    np.savez(os.environ["BENCHMARK_WEIGHTS"], **named_arrays(jax.device_get(weights)))
    if not isinstance(case, Images):
        return {}
    learner, tasks = torch_setup(case, changes, "eager", "meta")
    with FlopCounterMode(display=False) as counter:
        learner.loss_and_gradients(tasks[:1])
    return {"flop": counter.get_total_flops() * case.tasks}


def machine(case, changes, unused):
    """Versions, the rate of a large matrix product, the agreement check, and the PID update beside Adam's."""
    import jax
    import optax
    import torch
    from agreement import disagreement

    import lapid_jax

    def update_time(tx):
        params = [jax.numpy.ones((1000, 1000)) for _ in range(10)]
        grads, carried = optax.tree.scale(0.1, params), [(params, tx.init(params))]

        @jax.jit(donate_argnums=(0, 1))
        def step(params, state, grads):
            updates, state = tx.update(grads, state)
            return optax.apply_updates(params, updates), state

        return timed(lambda: carried.append(jax.block_until_ready(step(*carried.pop(), grads))))[1]

    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = (
        jax.numpy.ones((size, size)),
        jax.jit(lambda x: jax.numpy.dot(x, x, precision=changes["precision"])),
    )
    return {
        "description": f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}, "
        f"PyTorch {torch.__version__}",
        "gpu": jax.default_backend() != "cpu",
        "rate": 2 * size**3 / timed(lambda: product(matrix).block_until_ready())[1],
        "pid": update_time(lapid_jax.pid(1e-3)),
        "adam": update_time(optax.adam(1e-3)),
        "disagreement": disagreement(Images("conv4", 20, 3, 2)),
    }


if __name__ == "__main__":
    worker, case_name, changes, argument = json.loads(sys.argv[1])
    print(
        json.dumps(
            globals()[worker](next(case for case in CASES if str(case) == case_name), changes, argument)
        )
    )
