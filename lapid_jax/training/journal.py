"""Training curves, written to `metrics.jsonl` and for TensorBoard."""

import io
import json
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from lapid_jax import run_folder
from lapid_jax.files import write_whole

_EVENTS = "tensorboard/events.out.tfevents.lapid"


def _record(**fields: object) -> bytes:
    # TensorBoard's usual writer is a thread, which would hang the run on a full disk.
    RecordWriter(record := io.BytesIO()).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return record.getvalue()


def rewind(folder: Path, step: int) -> None:
    """Drops what was logged after `step`, which a resumed run will log again."""
    lines = [line for line in run_folder.read_metrics(folder) if line["step"] <= step]
    write_whole(folder / run_folder.METRICS, "".join(json.dumps(line) + "\n" for line in lines))
    # A running TensorBoard would go on watching a file that was replaced. It does turn to one with a later name.
    last = max((int(path.suffix[1:]) for path in folder.glob(f"{_EVENTS}.{'[0-9]' * 6}")), default=0)
    restart = _record(file_version="brain.Event:2") + _record(step=step + 1, session_log={"status": "START"})
    write_whole(folder / f"{_EVENTS}.{last + 1:06d}", restart)


def append(folder: Path, line: run_folder.LogLine) -> None:
    """Logs one line."""
    values = [{"tag": tag, "simple_value": x} for tag, x in line.items() if tag != "step" and x is not None]
    run_folder.append_durably(folder / run_folder.METRICS, json.dumps(line).encode() + b"\n")
    run_folder.append_durably(
        max(folder.glob(f"{_EVENTS}.*")), _record(step=line["step"], summary={"value": values})
    )
