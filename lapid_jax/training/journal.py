"""Training curves, written to `metrics.jsonl` and for TensorBoard."""

import json
import time
from pathlib import Path
from typing import Any

from lapid_jax import run_folder
from lapid_jax.files import write_whole

_EVENTS = Path("tensorboard", "events.out.tfevents.lapid")


def rewind(folder: Path, step: int) -> None:
    """Drops what was logged after `step`, which a resumed run will log again."""
    lines = [line for line in run_folder.read_metrics(folder) if line["step"] <= step]
    write_whole(folder / run_folder.METRICS, "".join(json.dumps(line) + "\n" for line in lines))
    write_whole(folder / _EVENTS, b"".join(map(_event, lines)))


def append(folder: Path, line: dict[str, Any]) -> None:
    """Logs one line."""
    run_folder.append_durably(folder / run_folder.METRICS, json.dumps(line).encode() + b"\n")
    run_folder.append_durably(folder / _EVENTS, _event(line))


def _event(line: dict[str, Any]) -> bytes:
    # tensorboardX's own writer is a thread, which would hang the run on a full disk.
    from tensorboardX.proto.event_pb2 import Event
    from tensorboardX.record_writer import masked_crc32c

    values = [
        {"tag": tag, "simple_value": value}
        for tag, value in line.items()
        if tag != "step" and value is not None
    ]
    data = Event(wall_time=time.time(), step=line["step"], summary={"value": values}).SerializeToString()
    return b"".join(
        part + masked_crc32c(part).to_bytes(4, "little") for part in (len(data).to_bytes(8, "little"), data)
    )
