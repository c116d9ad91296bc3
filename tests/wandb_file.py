"""Reading an offline W&B run back: a 7-byte header, then protobuf records in LevelDB's log framing."""

import json
import struct
from dataclasses import dataclass
from pathlib import Path

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK = 32768


def _records(data):
    position, pieces = 7, b""
    while position + 7 <= len(data):
        if (left := _BLOCK - position % _BLOCK) < 7:
            position += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def _items(items):
    found = {}
    for item in items:
        *parents, key = item.nested_key or [item.key]
        target = found
        for parent in parents:
            target = target.setdefault(parent, {})
        target[key] = json.loads(item.value_json)
    return found


@dataclass
class OfflineRun:
    name: str
    history: list
    summary: dict
    axes: dict
    files: Path
    alerts: list

    def curve(self, key):
        return {row["trainer/global_step"]: row[key] for row in self.history if key in row}

    def table(self, key):
        return json.loads((self.files / list(self.curve(key).values())[-1]["path"]).read_text())


def offline_runs(folder):
    runs = []
    for path in sorted(Path(folder).glob("**/offline-run-*/*.wandb")):
        records = list(_records(path.read_bytes()))
        runs.append(
            OfflineRun(
                next(record.run.display_name for record in records if record.HasField("run")),
                [_items(record.history.item) for record in records if record.HasField("history")],
                {key: value for record in records for key, value in _items(record.summary.update).items()},
                {r.metric.glob_name: r.metric.step_metric for r in records if r.HasField("metric")},
                path.parent / "files",
                [(record.alert.title, record.alert.text) for record in records if record.HasField("alert")],
            )
        )
    return runs
