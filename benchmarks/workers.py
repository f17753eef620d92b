"""One measurement in a fresh process, so that its memory and compile time are its own."""

import fcntl
import functools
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
from cases import CASES, GRAPH, Images

SECONDS = float(os.environ["BENCHMARK_SECONDS"])
TURN = os.open(Path(os.environ["BENCHMARK_FOLDER"], "turn"), os.O_CREAT)


def wait_for_turn():
    """Workers prepare under a shared lock. From here until it exits, this one has the machine to itself."""
    fcntl.flock(TURN, fcntl.LOCK_EX)


def timed(function):
    """The median time of the calls after the first."""
    wait_for_turn()
    times = []
    while len(times) < 2 or sum(times[1:]) < SECONDS:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times[1:])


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
        started = time.perf_counter()
        with subprocess.Popen(command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": scratch}) as process:

            def log_of(lines):
                while len(log := run_folder.read_metrics(run)) < lines:
                    if process.poll() is not None:
                        raise SystemExit("lapid train failed")
                    time.sleep(0.02)
                return log

            log_of(1)
            first_line = time.perf_counter() - started
            process.send_signal(signal.SIGSTOP)
            wait_for_turn()
            lines = len(log_of(1))
            process.send_signal(signal.SIGCONT)
            *_, before, after = log_of(lines + 2)  # The next line's time includes the wait.
            process.send_signal(signal.SIGTERM)
        step = (after["elapsed_seconds"] - before["elapsed_seconds"]) / steps
        return {
            "step": step,
            "start": first_line - steps * step,
            "memory": load_trained(run).record["peak_memory_mb"],
        }


def ours_evaluation(case, changes, steps):
    """The scorer of `lapid evaluate`, with its sampling, per-step scores and nearest-neighbour reference."""
    import jax

    from lapid_jax.run_settings import Machine
    from lapid_jax.training import runtime
    from lapid_jax.training.scoring import Scorer

    runtime.start(case.tasks)
    config, problem = problem_of(case, changes)
    weights, episodes = jax.device_get(jax.jit(problem.init)(jax.random.key(0))), steps * case.tasks
    with runtime.computing(Machine.read(config)):
        scorer = Scorer(problem, config, "test", every_step=True)
        scorer([weights], case.tasks)
        return {"episode": timed(lambda: scorer([weights], episodes)) / episodes}


def weights_file(case):
    return Path(os.environ["BENCHMARK_FOLDER"], f"{case}.npz")


def as_graph(function):
    """`function` recorded as one CUDA graph, whose replay needs no Python and no launch for each kernel."""
    import torch

    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=side):
        result = function()
    return lambda: (graph.replay(), result)[1]


def torch_setup(case, changes, variant, device):
    from lapid_jax.config import load_config

    weights, config = (
        dict(np.load(weights_file(case))),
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
    learner, tasks = torch_setup(case, changes, variant.removesuffix(GRAPH), device)

    def made_ready(function):
        if variant.startswith("compile"):  # Compiling from two threads at once is not safe.
            function(tasks[:1])
        on_tasks = functools.partial(function, tasks)
        call = as_graph(on_tasks) if variant.endswith(GRAPH) else on_tasks
        call()
        return lambda: torch.as_tensor(call()).cpu()

    started = time.perf_counter()
    step = made_ready(learner.train_step)
    result = {"start": time.perf_counter() - started}
    memory = torch.cuda.max_memory_allocated() if device == "cuda" else resource.getrusage(0).ru_maxrss * 1024
    if case.scores_episodes:
        result["episode"] = timed(made_ready(learner.evaluate)) / case.tasks
    return result | {"step": timed(step), "memory": memory // 10**6}


def prepare(case, changes, unused):
    """Saves the initial weights for PyTorch, and counts a step's operations with direct convolution."""
    import jax
    from torch.utils.flop_counter import FlopCounterMode

    from lapid_jax.weights import named_arrays

    weights = jax.jit(problem_of(case, changes)[1].init)(jax.random.key(0))
    np.savez(weights_file(case), **named_arrays(jax.device_get(weights)))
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

        return timed(lambda: carried.append(jax.block_until_ready(step(*carried.pop(), grads))))

    difference = disagreement(Images("conv4", 20, 3, 2))
    size = 2048 if jax.default_backend() == "cpu" else 8192
    matrix, product = (
        jax.random.normal(jax.random.key(0), (size, size)),
        jax.jit(lambda x: jax.numpy.dot(x, x, precision=changes["precision"])),
    )
    return {
        "description": f"{jax.devices()[0].device_kind}, {os.cpu_count()} cores, JAX {jax.__version__}, "
        f"PyTorch {torch.__version__}",
        "gpu": jax.default_backend() != "cpu",
        "rate": 2 * size**3 / timed(lambda: product(matrix).block_until_ready()),
        "pid": update_time(lapid_jax.pid(1e-3)),
        "adam": update_time(optax.adam(1e-3)),
        "disagreement": difference,
    }


if __name__ == "__main__":
    worker, case_name, changes, argument = json.loads(sys.argv[1])
    fcntl.flock(TURN, fcntl.LOCK_SH)
    print(
        json.dumps(
            globals()[worker](next(case for case in CASES if str(case) == case_name), changes, argument)
        )
    )
