"""Times each adjoint beside TorchOpt, hand-written PyTorch and Optimistix, on CPU, and prints a Markdown table.

Each figure comes from a fresh process. Memory is the growth of its peak resident size over the calls, after compiling.
"""

import argparse
import ctypes
import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from differentiation_cases import CASES, DECAY, RATE, Ops, in_a_loop

SOLVER_STEPS = 10


def ours(case, way, blocks="scanned"):
    import jax

    from lapid_jax import adjoints

    ways = {
        "unrolled": adjoints.unrolled(),
        "checkpointed": adjoints.checkpointed(),
        "mixed": adjoints.mixed(),
        "checkpointed mixed": adjoints.checkpointed(adjoints.mixed()),
        "implicit": adjoints.implicit(SOLVER_STEPS, tolerance=0),
    }
    return compiled(jax.grad(case.in_jax(ways[way], blocks)), case)


def compiled(function, case):
    import jax

    start = jax.device_put(case.arrays())
    program = jax.jit(function).lower(start).compile()

    def call():
        return jax.block_until_ready(program(start))

    call.planned = f"{program.memory_analysis().temp_size_in_bytes / 1e6:.1f}"
    return call


def optimistix(case):
    import jax
    import lineax
    import optax
    import optimistix as optx

    def meta_loss(start):
        inner, outer = case.jax_losses(start)
        solver = optx.OptaxMinimiser(optax.sgd(RATE, DECAY), rtol=0, atol=0)
        adjoint = optx.ImplicitAdjoint(
            lineax.CG(rtol=0, atol=0, max_steps=SOLVER_STEPS, stabilise_every=None)
        )
        options = {
            "max_steps": case.steps,
            "throw": False,
            "tags": frozenset({lineax.positive_semidefinite_tag}),
        }
        return outer(optx.minimise(inner, solver, start, start, adjoint=adjoint, **options).value)

    return compiled(jax.grad(meta_loss), case)


def pytorch(case, way):
    import torch
    import torchopt

    ops = Ops(torch.tanh, functools.partial(torch.softmax, dim=-1), torch.rsqrt, in_a_loop)
    start = {name: torch.tensor(array, requires_grad=True) for name, array in case.arrays().items()}
    inner, outer = case.losses(ops, start, torch.tensor(case.examples()))
    names, first = list(start), tuple(start.values())

    def named(values):
        return dict(zip(names, values, strict=True))

    def gradient(params, graph=True):
        return torch.autograd.grad(inner(named(params)), params, create_graph=graph)

    def by_hand(params, graph=True):
        momentum = [torch.zeros_like(x) for x in params]
        for _ in range(case.steps):
            grads = gradient(params, graph)
            with torch.set_grad_enabled(graph):
                momentum = torch._foreach_add(grads, momentum, alpha=DECAY)
                params = torch._foreach_add(params, momentum, alpha=-RATE)
            params = [x.requires_grad_() for x in params]
        return params

    def unrolled():
        return torch.autograd.grad(outer(named(by_hand(first))), first)

    def with_torchopt():
        tx, params = torchopt.sgd(RATE, momentum=DECAY, moment_requires_grad=True), first
        state = tx.init(params)
        for _ in range(case.steps):
            updates, state = tx.update(gradient(params), state, inplace=False)
            params = torchopt.apply_updates(params, updates, inplace=False)
        return torch.autograd.grad(outer(named(params)), first)

    def implicit():
        params = by_hand(first, graph=False)
        flat = torch.cat([x.ravel() for x in gradient(params)])

        def slope(output, vector=None, of=params):
            return torch.cat([x.ravel() for x in torch.autograd.grad(output, of, vector, retain_graph=True)])

        residual = direction = slope(outer(named(params)))
        solution = torch.zeros_like(residual)
        for _ in range(SOLVER_STEPS):
            curved, size = slope(flat, direction), residual @ residual
            step = size / (direction @ curved)
            solution, residual = solution + step * direction, residual - step * curved
            direction = residual + (residual @ residual) / size * direction
        return torch.autograd.grad(flat, first, -solution)

    def implicit_with_torchopt():
        condition = torch.func.grad(lambda params, start: inner(named(params), named(start)))
        solve = torchopt.linear_solve.solve_cg(maxiter=SOLVER_STEPS, rtol=0, atol=0)

        @torchopt.diff.implicit.custom_root(condition, argnums=1, solve=solve)
        def minimum(params, start):
            with torch.enable_grad():
                return tuple(x.detach() for x in by_hand(first, graph=False))

        return torch.autograd.grad(outer(named(minimum(tuple(x.detach() for x in first), first))), first)

    ways = {
        function.__name__: function
        for function in (unrolled, with_torchopt, implicit, implicit_with_torchopt)
    }
    return lambda: named(ways[way]())


def variants(name):
    """The first is the reference for the others' gradients."""
    if name == "implicit":
        return {
            "`implicit`": functools.partial(ours, way="implicit"),
            "Optimistix": optimistix,
            "PyTorch by hand": functools.partial(pytorch, way="implicit"),
            "TorchOpt": functools.partial(pytorch, way="implicit_with_torchopt"),
        }
    ways = ("unrolled", "checkpointed", "mixed", "checkpointed mixed")
    found = {f"`{way}`": functools.partial(ours, way=way) for way in ways}
    if name == "transformer":
        for way, blocks in itertools.product(("unrolled", "mixed"), ("looped", "plain")):
            found[f"`{way}`, {blocks} blocks"] = functools.partial(ours, way=way, blocks=blocks)
    peers = {"PyTorch by hand": "unrolled", "TorchOpt": "with_torchopt"}
    return found | {label: functools.partial(pytorch, way=way) for label, way in peers.items()}


def megabytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) / 1000


def measure(name, variant, seconds):
    call = variants(name)[variant](CASES[name])
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # Or the calls would reuse what compiling has freed, unseen.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, gradient, times = megabytes("VmRSS"), call(), []
    while len(times) < 3 or sum(times) < seconds:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    sample = np.concatenate([np.asarray(gradient[key]).ravel()[:20] for key in sorted(gradient)])
    return {
        "seconds": statistics.median(times),
        "memory": megabytes("VmHWM") - before,
        "planned": getattr(call, "planned", ""),
        "sample": sample.tolist(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.worker:
        print(json.dumps(measure(args.cases[0], args.worker, args.seconds)))
        return
    print("| Case | Way | ms | MB | Planned MB | Gradient's relative difference |\n|---|---|---|---|---|---|")
    for name in args.cases:
        reference = None
        for variant in variants(name):
            command = [
                sys.executable,
                __file__,
                "--cases",
                name,
                f"--seconds={args.seconds}",
                f"--worker={variant}",
            ]
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
            reference = np.array(result["sample"]) if reference is None else reference
            difference = np.linalg.norm(result["sample"] - reference) / np.linalg.norm(reference)
            cells = (
                name,
                variant,
                f"{1000 * result['seconds']:.0f}",
                f"{result['memory']:.0f}",
                result["planned"],
                f"{difference:.0e}",
            )
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
