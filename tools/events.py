"""Copy runs' metrics into TensorBoard's event files."""

import math
import os
import time
from pathlib import Path

from . import RunError
from .runs import Run, find_runs

SUFFIX = ".chalkrl"  # marks the event files that a later call may replace


class EventLog:
    """The events of one run."""

    def __init__(self, run: Run, folder: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for old in folder.glob(f"events.*{SUFFIX}"):
            old.unlink()
        self.writer = EventFileWriter(str(folder), max_queue_size=1000, filename_suffix=SUFFIX)
        self.run, self.rows, self.complete = run, 0, False
        self.started = (run.folder / "config.json").stat().st_mtime

    def catch_up(self) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self.complete = self.run.finished  # asked first, so that no last row is missed
        for row in self.run.metrics()[self.rows :].to_dict("records"):
            event = Event(step=int(row.pop("step")), wall_time=self.started + row.pop("seconds"))
            for name, value in row.items():
                if not math.isnan(value):
                    event.summary.value.add(tag=name, simple_value=value)
            self.writer.add_event(event)
            self.rows += 1
        self.writer.flush()
        if self.complete:
            self.writer.close()


def write_events(paths: list[Path], out: Path, follow: bool) -> None:
    """One subfolder of `out` per run. With `follow`, go on until all have finished."""
    logs: dict[Path, EventLog] = {}
    while True:
        for run in find_runs(paths):
            if run.folder not in logs:
                root = os.path.commonpath([path.resolve().parent for path in paths])
                logs[run.folder] = EventLog(run, out / run.folder.resolve().relative_to(root))
            if not logs[run.folder].complete:
                logs[run.folder].catch_up()
        if not follow or logs and all(log.complete for log in logs.values()):
            break
        time.sleep(1)
    if not logs:
        raise RunError("found no run folder to write events for")
    print(f"wrote the events of {len(logs)} runs to {out}")
