"""`lapid check`: whether this machine gives the right answers, and how it computes fastest."""

import functools
import logging
import os
import platform
import re
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import jax

from lapid_jax import run_folder
from lapid_jax.check import answers, timings
from lapid_jax.check.answers import Finding
from lapid_jax.errors import UserError
from lapid_jax.files import local
from lapid_jax.training import runtime

_MARK = "lapid_check"

log = logging.getLogger(__name__)


def _machine() -> dict[str, object]:
    return {
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "platform": jax.default_backend(),
        "runtime": jax.devices()[0].client.platform_version,
        "cores": os.cpu_count(),
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "versions": runtime.versions(),
    }


def _attempt(part: Callable[[], Finding]) -> Finding:
    """A failure is a finding too. The file is meant to be sent, so it names no folder of this machine."""
    started = time.monotonic()
    try:
        finding = part()
    except Exception as error:  # A driver or a compiler may raise anything.
        finding = {"passed": False, "error": re.sub(r"(?<!\w)/[^\s'\"]+/", "…/", repr(error))[:2000]}
    return finding | {"seconds": round(time.monotonic() - started)}


def check(output: Path, quick: bool = False) -> None:
    """Runs every part, and writes what it found after each. Raises at the end if any failed."""
    if local(output).exists() and _MARK not in (run_folder.json_or_none(output) or {}):
        raise UserError(f"{output} exists, and is not from `lapid check`; choose another --output")
    runtime.start(tasks=2)
    if jax.process_count() > 1:
        raise UserError("`lapid check` tests one machine: run it without LAPID_DISTRIBUTED")
    report, failed = {_MARK: 1, "machine": _machine()}, []
    with tempfile.TemporaryDirectory() as scratch:
        run = Path(scratch, "run")
        parts: dict[str, Callable[[], Finding]] = {
            "agreement": answers.agreement,
            "training": functools.partial(answers.training, run),
            "resuming": functools.partial(answers.resuming, run, Path(scratch, "resumed")),
            "predict": functools.partial(answers.prediction, run),
            "timings": functools.partial(timings.timings, quick),
        }
        for name, part in parts.items():
            report[name] = finding = _attempt(part)
            failed += [] if finding["passed"] else [name]
            run_folder.write_json(output, report)
            details = {key: value for key, value in finding.items() if key != "passed"}
            print(f"{name}: {'passed' if finding['passed'] else 'FAILED'} {details}", flush=True)
    log.info("wrote %s", output)
    if failed:
        raise UserError(f"this machine failed: {', '.join(failed)}. {output} has the details")
