"""Times lapid_jax beside PyTorch, on CPU or GPU, and prints Markdown tables.

python benchmarks/run.py
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cases import CASES, ON_CPU, ON_GPU, VARIANTS

# Keeping freed memory spares PyTorch's tuned variants a page fault for every new tensor.
KEEP_MEMORY = {"MALLOC_TRIM_THRESHOLD_": str(2**40), "MALLOC_MMAP_MAX_": "0", "MALLOC_ARENA_MAX": "1"}


def measure(worker, case, changes, argument=None):
    job = json.dumps([worker, str(case), changes, argument])
    tuned = os.environ | (KEEP_MEMORY if worker == "pytorch" and argument != "baseline" else {})
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("workers.py"), job],
        env=tuned,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        print(f"{case} {worker} {argument} failed ({done.returncode}): {done.stderr[-600:]}", file=sys.stderr)
        return {}
    result = json.loads(done.stdout.splitlines()[-1])
    print(case, worker, argument, result, file=sys.stderr, flush=True)
    return result


def timed_steps(case, flop, machine, seconds):
    """About that many seconds' worth, and enough to spread the cost of a call."""
    if not flop:
        return 1000 if case.config == "sinusoid" else 8
    # A guess: on a GPU, launching kernels holds a step far below the matrix rate.
    rate = machine["rate"] / flop / (20 if machine["gpu"] else 1)
    return round(max(1, min(200, seconds * rate), min(4, 16 * rate)))


def table(header, lines):
    print(
        "\n".join(f"| {' | '.join(line)} |" for line in [header, ["---"] * len(header), *lines]), end="\n\n"
    )


def comparison(ours, theirs, key):
    """Our time, then the baseline's and the best other variant's, each with its ratio to ours."""

    def versus(result):
        return (
            f"{1000 * result[key]:.{1 if result[key] < 0.1 else 0}f} ({result[key] / ours[key]:.1f}×)"
            if key in result
            else "failed"
        )

    rivals = {name: result for name, result in theirs.items() if name != "baseline" and key in result}
    best = min(rivals, key=lambda name: rivals[name][key], default="")
    baseline = versus(theirs["baseline"]) if "baseline" in theirs else ""
    return [
        f"{1000 * ours[key]:.1f}",
        baseline,
        f"{versus(rivals[best])} {best}" if best else "",
    ], rivals.get(best, {})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", default="", help=f"a regular expression for names such as {CASES[0]}")
    parser.add_argument(
        "--variants", nargs="*", choices=VARIANTS, help="PyTorch's (default: all that suit the device)"
    )
    parser.add_argument(
        "--precision", default="float32", choices=["float32", "tensorfloat32"], help="for both"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="a config key of ours"
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="workers that compile at once; each is still timed alone"
    )
    parser.add_argument("--seconds", type=float, default=2.5, help="how long to time each for")
    args = parser.parse_args()
    changes = {"precision": args.precision} | dict(item.split("=", 1) for item in args.set)
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Workers and their children share the GPU.

    cases = [case for case in CASES if re.search(args.cases, str(case))]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(args.jobs) as pool:
        os.environ |= {"BENCHMARK_FOLDER": scratch, "BENCHMARK_SECONDS": str(args.seconds)}
        checking = pool.submit(measure, "machine", CASES[0], changes)
        flops = [
            done.get("flop", 0) for done in pool.map(lambda case: measure("prepare", case, changes), cases)
        ]
        machine = checking.result()
        if not machine.get("disagreement", 1) < 1e-8:
            raise SystemExit("the two frameworks do not compute the same loss and meta-gradient")
        suited = ON_GPU if machine["gpu"] else ON_CPU
        variants = suited if args.variants is None else args.variants
        pending = []
        for case, flop in zip(cases, flops, strict=True):
            steps = timed_steps(case, flop, machine, args.seconds)
            workers = ["ours_training"] + ["ours_evaluation"] * case.scores_episodes
            pending.append(
                {name: pool.submit(measure, name, case, changes, steps) for name in workers}
                | {
                    n: pool.submit(measure, "pytorch", case, changes, n)
                    for n in variants
                    if n in case.variants
                }
            )
    training, evaluation = [], []
    for case, flop, futures in zip(cases, flops, pending, strict=True):
        theirs = {name: future.result() for name, future in futures.items()}
        ours, scored = theirs.pop("ours_training"), theirs.pop("ours_evaluation", {})
        if ours:
            times, best = comparison(ours, theirs, "step")
            both = [
                f"{ours[key]:.0f} / {best[key]:.0f}" if best else f"{ours[key]:.0f}"
                for key in ("start", "memory")
            ]
            share = f"{flop / ours['step'] / machine['rate']:.0%}" if flop else ""
            training.append([str(case), *times, *both, share])
        if scored:
            evaluation.append([str(case).removesuffix("-order2"), *comparison(scored, theirs, "episode")[0]])

    print(f"{machine['description']}; {machine['rate'] / 1e9:.0f} GFLOP/s in a large matrix product.")
    print(f"Loss and meta-gradient agree to {machine['disagreement']:.0e}.")
    print(
        f"Update of 10 million parameters: pid {1000 * machine['pid']:.1f} ms, adam {1000 * machine['adam']:.1f} ms.\n"
    )
    times = ["lapid_jax, ms", "Baseline, ms", "Best PyTorch, ms"]
    table(
        ["Training step", *times, "Start, s (ours / best)", "Peak MB (ours / best)", "Matrix rate"], training
    )
    table(["Evaluation episode", *times], evaluation)


if __name__ == "__main__":
    main()
