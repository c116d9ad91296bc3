"""Reading a stored run. `docs/outputs.md` describes the format."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import yaml

from lightning_geom._credentials import public_settings
from lightning_geom.findings.finding import Evidence, Finding
from lightning_geom.findings.review import check_statuses, review
from lightning_geom.measurement.encoding import FORMAT_VERSION, decode, decode_findings, decode_maps
from lightning_geom.measurement.faults import Faults, warn_of_failed_rule
from lightning_geom.measurement.record import RunRecord
from lightning_geom.measurement.settings import flat_settings
from lightning_geom.measurement.snapshot import Snapshot
from lightning_geom.reporting.files import replace_file
from lightning_geom.reporting.locations import Location, RemotePath, listing, locate
from lightning_geom.reporting.stored_audit import AuditSummary, Hardest, decode_audit, decode_hardest

T = TypeVar("T")

REPORT = "report.html"
PROBES = "probes"
HYDRA = ".hydra"
# Hugging Face's `push_to_hub` uploads all of `output_dir` but what begins with an underscore.
UNSHARED_FOLDER = "_geometry"
_FOLDERS = (UNSHARED_FOLDER, "geometry")
FINDINGS, MAPS, TRAINING = "findings.json", "maps.json", "training.json"
AUDIT, SAMPLES = "audit.json", "samples.csv"
SCAN_FILES = ("boundary_points.csv", "hardest.json", AUDIT, SAMPLES)
AUDIT_FILES = (*SCAN_FILES, REPORT)
_MAX_FILE_BYTES = 64 * 2**20


@dataclass
class Run:
    """A run's snapshots in step order, and whatever else it has.

    Attributes:
        baseline: The snapshot of the random network.
        hardest: The top of a `BoundaryScan`.
        findings: What looked wrong with the run.
        warnings: The monitor's own.
        description: What was measured.
        training: The inputs of the first training batches.
        probes: The runs of `extra_probes`.
        folder: Where it was read from.
        checks: By kind of finding that was not found, "" if its check passed, or else why it did not run.
        audit: The counts of an audit, and the top of its rankings.
        settings: Its hyperparameters as text, by dotted name.
        status: "running", "finished", how else it ended, or "" if that is not known.
    """

    name: str
    history: list[Snapshot] = field(default_factory=list)
    baseline: Snapshot | None = None
    hardest: Hardest | None = None
    findings: list[Finding] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    description: str = ""
    training: Snapshot | None = None
    probes: dict[str, "Run"] = field(default_factory=dict)
    folder: str = ""
    checks: dict[str, str] = field(default_factory=dict)
    audit: AuditSummary | None = None
    settings: dict[str, str] = field(default_factory=dict)
    status: str = ""

    @classmethod
    def of(cls, record: RunRecord) -> "Run":
        """Return a live run."""
        return cls(
            name=record.heading.name,
            settings=dict(record.heading.settings),
            status=record.heading.status,
            history=list(record.history),
            baseline=record.baseline,
            findings=list(record.findings),
            warnings=list(record.warnings),
            description=record.description,
            training=record.training,
            checks=dict(record.checks),
            probes={probe: Run(probe, list(other.history)) for probe, other in record.probes.items()},
        )


def _evidence(run: Run) -> Evidence:
    return Evidence(run.history, {name: probe.history for name, probe in run.probes.items()}, run.training)


def replayed_findings(run: Run) -> list[Finding]:
    """Return what the rules make of a run's snapshots. A rule that fails gives a warning, and the others go on."""
    found: list[Finding] = []
    review(found, _evidence(run), 0, (), partial(warn_of_failed_rule, Faults()))
    return found


def reviewed(run: Run) -> Run:
    """Return a run that has no findings of its own with those of today's rules."""
    findings = replayed_findings(run)
    return replace(run, findings=findings, checks=check_statuses(findings, _evidence(run), ()))


def write_json(path: Location, content: dict[str, Any]) -> None:
    replace_file(path, json.dumps({"format": FORMAT_VERSION, **content}, separators=(",", ":"), allow_nan=False))


def read_json(path: Location, build: Callable[[dict[str, Any]], T]) -> T:
    """Return `build` of a file's content, or raise a `ValueError` that names the file and the cause."""
    if (path.stat().st_size if isinstance(path, Path) else path.size()) > _MAX_FILE_BYTES:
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


def write_hardest(folder: Location, hardest: Hardest) -> None:
    write_json(folder / "hardest.json", asdict(hardest))


def write_audit(folder: Location, audit: AuditSummary) -> None:
    write_json(folder / AUDIT, asdict(audit))


def with_scan(run: Run, folder: Location) -> Run:
    """Return `run` with what a scan or an audit has stored in `folder`."""
    hardest, audit = folder / "hardest.json", folder / AUDIT
    return replace(
        run,
        hardest=read_json(hardest, decode_hardest) if hardest.exists() else None,
        audit=read_json(audit, decode_audit) if audit.exists() else None,
    )


def _read_maps(run: Run, content: dict[str, Any]) -> None:
    by_step = {maps["step"]: decode_maps(maps) for maps in content["maps"]}
    run.history = [replace(snapshot, **by_step.get(snapshot.step, {})) for snapshot in run.history]


def _read_findings(run: Run, content: dict[str, Any]) -> None:
    run.findings = decode_findings(content["findings"])
    run.description = str(content["description"])
    run.warnings = [str(text) for text in content["warnings"]]
    run.checks = {str(kind): str(reason) for kind, reason in content.get("checks", {}).items()}
    run.status = str(content.get("status", ""))


def _public_setting(key: str, text: str) -> str:
    """Return a stored setting without its credential. A stored run may hold one, and reports are passed around."""
    is_plain = re.fullmatch(r"None|True|False|[-+\d.e, \[\]]*", text) is not None
    return text if is_plain else str(public_settings(text, tuple(key.split("."))))


def _read_heading(run: Run, content: dict[str, Any]) -> None:
    run.name = str(content["name"])
    run.settings = {str(key): _public_setting(str(key), str(text)) for key, text in content.get("settings", {}).items()}


def _hydra_settings(job: Location) -> dict[str, str]:
    """Return the config of the Hydra job that has this folder. A run is no worse for lacking one."""
    with suppress(OSError, yaml.YAMLError):
        if isinstance(config := yaml.safe_load((job / HYDRA / "config.yaml").read_bytes()), dict):
            # Hydra stores references unresolved, and they would hide the values that the run recorded.
            return {key: text for key, text in flat_settings(config).items() if "${" not in text}
    return {}


def _holds_run(folder: Location) -> bool:
    return any((folder / name).exists() for name in ("run.json", "snapshots", "hardest.json", AUDIT))


def holds_curves(folder: Location) -> bool:
    """Return whether `folder` has more than one measurement, which only training gives."""
    return len(listing(folder / "snapshots")) > 1


def run_folder(given: Location) -> Location | None:
    return next((folder for folder in (given, *(given / name for name in _FOLDERS)) if _holds_run(folder)), None)


def load_run(path: str | PathLike[str] | RemotePath) -> Run:
    """Read a callback's `dirpath`, or the folder that holds it as `geometry/` or `_geometry/`.

    Args:
        path: A local path or an fsspec URL.

    Returns:
        The run, with its further probes.

    Raises:
        ValueError: If the run is missing, damaged or from a newer version. It names the file and the cause.
    """
    given = locate(path)
    folder = run_folder(given)
    if folder is None:
        raise ValueError(f"{given} holds no stored run. Give the `geometry` folder, the one with run.json in it.")
    place = folder.resolve() if isinstance(folder, Path) else folder
    run = with_scan(Run(place.parent.name if place.name in _FOLDERS else place.name, folder=str(place)), folder)
    if (folder / "run.json").exists():
        read_json(folder / "run.json", partial(_read_heading, run))
    if place.name == "geometry":
        run.settings |= _hydra_settings(place.parent)
    files = [file for file in listing(folder / "snapshots") if fnmatchcase(file.name, "[0-9]*.json")]
    run.history = sorted((read_json(file, decode) for file in files), key=lambda snapshot: snapshot.step)
    if (folder / "baseline.json").exists():
        run.baseline = read_json(folder / "baseline.json", decode)
    if (folder / TRAINING).exists():
        run.training = read_json(folder / TRAINING, decode)
    if (folder / MAPS).exists():
        read_json(folder / MAPS, partial(_read_maps, run))
    run.probes = {entry.name: load_run(entry) for entry in listing(folder / PROBES) if _holds_run(entry)}
    if not (folder / FINDINGS).exists():
        return reviewed(run)
    read_json(folder / FINDINGS, partial(_read_findings, run))
    return run
