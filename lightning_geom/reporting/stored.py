"""A run on disk. `docs/outputs.md` describes the format."""

import json
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from lightning_geom.measurement.encoding import FORMAT_VERSION, decode, encode
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.files import append_file, csv_text, replace_file, set_aside

T = TypeVar("T")

REPORT = "report.html"
PROBES = "probes"
SCAN_FILES = ("boundary_points.csv", "hardest.json")
_MONITOR_FILES = ("run.json", "snapshots", "baseline.json", "scalars.csv", "baseline.csv", REPORT, PROBES, *SCAN_FILES)
_COLUMNS = ("step", "epoch", "layer", "quantity", "value")
_MAX_FILE_BYTES = 64 * 2**20


@dataclass
class Example:
    """A sample. `png` is its picture in base64, if it is an image."""

    index: int
    label: str
    png: str | None = None


@dataclass
class HardSample:
    score: float
    sample: Example
    closest_inter: Example
    farthest_intra: Example


@dataclass
class Hardest:
    """The top of a `BoundaryScan`."""

    layer: str
    step: int
    scanned: int
    samples: list[HardSample]


@dataclass
class Run:
    """A run's snapshots in step order, with its random baseline and its hardest samples if it has them."""

    name: str
    history: list[Snapshot] = field(default_factory=list)
    baseline: Snapshot | None = None
    hardest: Hardest | None = None


def _write_json(path: Path, content: dict[str, Any]) -> None:
    replace_file(path, json.dumps({"format": FORMAT_VERSION, **content}, separators=(",", ":"), allow_nan=False))


def _read_json(path: Path, build: Callable[[dict[str, Any]], T]) -> T:
    if path.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(f"{path} is larger than 64 MiB, the limit for a file of a stored run. Move it away.")
    try:
        content = json.loads(path.read_bytes())
        if content["format"] <= FORMAT_VERSION:
            return build(content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged: {cause}. Restore it, or move it away to read the rest.") from error
    raise ValueError(
        f"{path} has format {content['format']}, and this version reads up to {FORMAT_VERSION}. Upgrade lightning_geom."
    )


def _decode_hardest(data: dict[str, Any]) -> Hardest:
    roles = ("sample", "closest_inter", "farthest_intra")
    samples = [HardSample(float(row["score"]), *(Example(**row[role]) for role in roles)) for row in data["samples"]]
    return Hardest(str(data["layer"]), int(data["step"]), int(data["scanned"]), samples)


def write_hardest(folder: Path, hardest: Hardest) -> None:
    _write_json(folder / "hardest.json", asdict(hardest))


def read_hardest(folder: Path) -> Hardest | None:
    path = folder / "hardest.json"
    return _read_json(path, _decode_hardest) if path.exists() else None


def _holds_run(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("run.json", "snapshots", "hardest.json"))


def load_run(path: str | PathLike[str]) -> Run:
    """Read a callback's `dirpath`, or the folder that holds it as `geometry/`.

    Raises `ValueError`, naming the file and the cause, if the run is missing, damaged or from a newer version.
    """
    given = Path(path).expanduser()
    folder = next((f for f in (given, given / "geometry") if _holds_run(f)), None)
    if folder is None:
        raise ValueError(f"{given} holds no stored run. Give the `geometry` folder, the one with run.json in it.")
    run = Run(folder.resolve().parent.name, hardest=read_hardest(folder))
    if (folder / "run.json").exists():
        run.name = _read_json(folder / "run.json", lambda content: str(content["name"]))
    run.history = sorted((_read_json(f, decode) for f in folder.glob("snapshots/[0-9]*.json")), key=lambda s: s.step)
    if (folder / "baseline.json").exists():
        run.baseline = _read_json(folder / "baseline.json", decode)
    return run


def _scalar_rows(snapshots: list[Snapshot]) -> Iterator[tuple[Any, ...]]:
    for snapshot in snapshots:
        for layer, values in snapshot.scalars.items():
            yield from ((snapshot.step, snapshot.epoch, layer, name, value) for name, value in values.items())


class RunWriter:
    """Keeps a folder equal to a growing run. What a failed write missed is written by the next one."""

    def __init__(self, folder: Path, run_id: str, resumed: int) -> None:
        """The first `resumed` snapshots come from a checkpoint, and files of theirs that exist are kept."""
        self.folder, self.run_id, self.resumed = folder, run_id, resumed
        self._written: int | None = None
        self._has_baseline = False

    def _path(self, snapshot: Snapshot) -> Path:
        return self.folder / "snapshots" / f"{snapshot.step:09d}.json"

    def _claim(self, run: Run, resumed: list[Snapshot]) -> None:
        try:
            ours = _read_json(self.folder / "run.json", lambda content: content["id"] == self.run_id)
        except (OSError, ValueError):
            ours = False
        if ours:
            # What was measured after the checkpoint belongs to a future that is now being redone.
            set_aside(self.folder, set(self.folder.glob("snapshots/*.json")) - set(map(self._path, resumed)))
        else:
            set_aside(self.folder, [self.folder / name for name in _MONITOR_FILES])
        _write_json(self.folder / "run.json", {"id": self.run_id, "name": run.name})
        replace_file(self.folder / "scalars.csv", csv_text([_COLUMNS]))

    def write(self, run: Run) -> None:
        if self._written is None:
            self._claim(run, run.history[: self.resumed])
            self._written = 0
        for snapshot in run.history[self._written :]:
            if not self._path(snapshot).exists():
                _write_json(self._path(snapshot), encode(snapshot))
            append_file(self.folder / "scalars.csv", csv_text(_scalar_rows([snapshot])))
            self._written += 1
        if run.baseline is not None and not self._has_baseline:
            _write_json(self.folder / "baseline.json", encode(run.baseline))
            replace_file(self.folder / "baseline.csv", csv_text([_COLUMNS, *_scalar_rows([run.baseline])]))
            self._has_baseline = True
