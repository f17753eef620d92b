"""Copies a finished run's settings and scores into `experiments/results/NAME`, with the machine that made them.

python experiments/keep.py RUN STUDY/NAME
"""

import argparse
import importlib.metadata
import json
import os
import re
from pathlib import Path

from lapid_jax import run_folder

RESULTS = Path(__file__).with_name("results")


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1]
    cores = len(os.sched_getaffinity(0))
    return f"{processor}, {cores} core{'s' * (cores > 1)}, JAX {importlib.metadata.version('jax')}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name")
    parser.add_argument(
        "--machine", help="default: this one's processor, and the cores that this process may use"
    )
    parser.add_argument("--log", action="store_true", help="also keep the validation lines of the log")
    args = parser.parse_args()
    files = [run_folder.CONFIG, run_folder.RESULTS]
    files += [path.relative_to(args.run) for path in args.run.glob(f"{run_folder.EVALUATIONS}/*.json")]
    for name in files:
        content, target = run_folder.read_json(args.run / name), RESULTS / args.name / name
        if "path" in (data := content.get("config", content)["data"]):
            data["path"] = ""
        if "config" in content:
            content["machine"] = args.machine or machine()
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(json.dumps(content) + "\n")
    if args.log:
        lines = [
            line for line in run_folder.read_metrics(args.run) if any(k.startswith("val_") for k in line)
        ]
        (RESULTS / args.name / run_folder.METRICS).write_text(
            "".join(json.dumps(line) + "\n" for line in lines)
        )


if __name__ == "__main__":
    main()
