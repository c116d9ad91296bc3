"""Snapshots as JSON, for stored runs and checkpoints alike."""

import math
from typing import Any

import numpy as np

from lightning_geom.findings.finding import Finding
from lightning_geom.measurement.snapshot import Histogram, Snapshot, histogram_with

FORMAT_VERSION = 1


def number(value: float) -> float | str:
    """JSON has no NaN or infinity, so they are written as the strings that `float` reads."""
    return value if math.isfinite(value) else str(value)


def _encode_histogram(histogram: Histogram) -> dict[str, Any]:
    return {"counts": histogram.counts.tolist(), "edges": histogram.edges[[0, 1, -2, -1]].tolist()}


def _decode_histogram(data: dict[str, Any]) -> Histogram:
    return histogram_with(data["counts"], data["edges"])


def _by_layer(table: dict[str, dict[str, Any]], convert: Any) -> dict[str, dict[str, Any]]:
    return {layer: {name: convert(value) for name, value in row.items()} for layer, row in table.items()}


def encode(snapshot: Snapshot, distributions: bool = True) -> dict[str, Any]:
    """Without the maps, which for narrow inputs are the samples themselves."""
    return {
        "step": snapshot.step,
        "epoch": snapshot.epoch,
        "samples": snapshot.samples,
        "features_layer": snapshot.features_layer,
        "sketched": snapshot.sketched,
        "relu_depths": snapshot.relu_depths,
        "references": snapshot.references,
        "inner": snapshot.inner,
        "points": snapshot.points,
        "split": snapshot.split,
        "chance": number(snapshot.chance),
        "token_cosines": {layer: number(value) for layer, value in snapshot.token_cosines.items()},
        "lagging": snapshot.lagging,
        "still": snapshot.still,
        "moved": snapshot.moved,
        "inputs": _by_layer(snapshot.inputs, number),
        "entrances": _by_layer(snapshot.entrances, number),
        "scalars": _by_layer(snapshot.scalars, number),
        "skipped": snapshot.skipped,
        "histograms": _by_layer(snapshot.histograms, _encode_histogram) if distributions else {},
        "angle_maps": {layer: rows.tolist() for layer, rows in snapshot.angle_maps.items()} if distributions else {},
    }


def decode(data: dict[str, Any]) -> Snapshot:
    return Snapshot(
        step=int(data["step"]),
        epoch=int(data["epoch"]),
        samples=int(data["samples"]),
        features_layer=str(data["features_layer"]),
        sketched=[str(layer) for layer in data["sketched"]],
        relu_depths={layer: int(depth) for layer, depth in data["relu_depths"].items()},
        references={layer: str(name) for layer, name in data.get("references", {}).items()},
        inner=[str(layer) for layer in data.get("inner", ())],
        points=str(data.get("points", "samples")),
        split=str(data.get("split", "")),
        chance=float(data.get("chance", math.nan)),
        token_cosines={layer: float(value) for layer, value in data.get("token_cosines", {}).items()},
        lagging=[str(layer) for layer in data.get("lagging", ())],
        still=[str(layer) for layer in data.get("still", ())],
        moved=int(data.get("moved", 0)),
        inputs=_by_layer(data.get("inputs", {}), float),
        entrances=_by_layer(data.get("entrances", {}), float),
        scalars=_by_layer(data["scalars"], float),
        skipped=_by_layer(data["skipped"], int),
        histograms=_by_layer(data["histograms"], _decode_histogram),
        angle_maps={layer: np.array(rows, dtype=float).reshape(-1, 3) for layer, rows in data["angle_maps"].items()},
    )


def encode_maps(snapshot: Snapshot) -> dict[str, Any]:
    """Coordinates are thousandths, and the mark is 0 or 1."""
    columns = {layer: (rows * [1000, 1000, 1]).round().astype(int).T.tolist() for layer, rows in snapshot.maps.items()}
    colours = [colour if isinstance(colour, str) else number(colour) for colour in snapshot.colours]
    are_classes = all(isinstance(colour, str) for colour in snapshot.colours)
    return {"step": snapshot.step, "layers": columns, "colours": colours, "are_classes": are_classes}


def decode_maps(data: dict[str, Any], snapshot: Snapshot) -> None:
    scale = np.array([1000, 1000, 1], dtype=np.float32)
    snapshot.maps = {layer: np.array(rows, dtype=np.float32).T / scale for layer, rows in data["layers"].items()}
    snapshot.colours = list(map(str, data["colours"])) if data["are_classes"] else list(map(float, data["colours"]))


def decode_findings(entries: list[dict[str, Any]]) -> list[Finding]:
    return [
        Finding(str(e["kind"]), list(map(str, e["layers"])), int(e["step"]), e["resolved_step"], str(e["message"]))
        for e in entries
    ]
