"""Training curves, written to `metrics.jsonl` and for TensorBoard."""

import io
import json
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from lapid_jax import run_folder
from lapid_jax.files import write_whole

_EVENTS = Path("tensorboard", "events.out.tfevents.lapid")


def rewind(folder: Path, step: int) -> None:
    """Drops what was logged after `step`, which a resumed run will log again."""
    lines = [line for line in run_folder.read_metrics(folder) if line["step"] <= step]
    write_whole(folder / run_folder.METRICS, "".join(json.dumps(line) + "\n" for line in lines))
    write_whole(folder / _EVENTS, b"".join(map(_event, lines)))


def append(folder: Path, line: run_folder.LogLine) -> None:
    """Logs one line."""
    run_folder.append_durably(folder / run_folder.METRICS, json.dumps(line).encode() + b"\n")
    run_folder.append_durably(folder / _EVENTS, _event(line))


def _event(line: run_folder.LogLine) -> bytes:
    # TensorBoard's usual writer is a thread, which would hang the run on a full disk.
    values = [{"tag": tag, "simple_value": x} for tag, x in line.items() if tag != "step" and x is not None]
    event = Event(wall_time=time.time(), step=line["step"], summary={"value": values})
    RecordWriter(record := io.BytesIO()).write(event.SerializeToString())
    return record.getvalue()
