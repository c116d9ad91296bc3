"""A boundary scan as a table, and its hardest samples as pictures."""

import base64
import io
import math
from itertools import islice
from pathlib import Path
from typing import Any

from PIL import Image

from lightning_geom.measurement.scanning import Scan
from lightning_geom.probing.samples.batches import main_field, primary, tensors
from lightning_geom.reporting.files import csv_text, replace_file
from lightning_geom.reporting.stored import Example, Hardest, HardSample

_SHOWN = 24
_PIXELS = 128
_COLUMNS = (
    "index",
    "label",
    "farthest_intra_index",
    "farthest_intra_distance",
    "closest_inter_index",
    "closest_inter_distance",
    "closest_inter_label",
    "score",
)


def write_boundary_points(folder: Path, scan: Scan) -> None:
    far, far_row, near, near_row, score = (column.tolist() for column in scan.points)
    # Row -1, for "none", reads the entries appended here.
    indices, classes = [*scan.source.indices, -1], [*scan.classes, ""]
    rows = (
        (
            indices[k],
            classes[k],
            indices[far_row[k]],
            far[k],
            indices[near_row[k]],
            near[k],
            classes[near_row[k]],
            score[k],
        )
        for k in scan.order
    )
    replace_file(folder / "boundary_points.csv", csv_text([_COLUMNS, *rows]))


def _png(batch: Any) -> str | None:
    """The batch's one sample, if it has the shape of an image, stretched to the full range of brightness."""
    found = tensors(main_field(primary(batch)))
    if not found or found[0].ndim != 4:
        return None
    pixels = found[0][0].float().nan_to_num()
    pixels = pixels.movedim(0, -1) if pixels.shape[0] in (1, 3) else pixels
    if pixels.shape[-1] not in (1, 3):
        return None
    pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min()).clamp(min=1e-12)
    picture = Image.fromarray((255 * pixels).round().byte().expand(-1, -1, 3).contiguous().numpy())
    picture.thumbnail((_PIXELS, _PIXELS))
    buffer = io.BytesIO()
    picture.save(buffer, "PNG")
    return base64.b64encode(buffer.getvalue()).decode()


def hardest_samples(scan: Scan, step: int) -> Hardest:
    points = scan.points
    shown = list(islice((row for row in scan.order if math.isfinite(points.score[row])), _SHOWN))
    trios = [(row, int(points.closest_inter_index[row]), int(points.farthest_intra_index[row])) for row in shown]
    rows = sorted({row for trio in trios for row in trio})
    names = scan.source.class_names()
    examples = {}
    for row, batch in zip(rows, list(scan.source.read([[scan.source.indices[row]] for row in rows])), strict=True):
        label = scan.classes[row]
        name = names[label] if isinstance(label, int) and 0 <= label < len(names) else label
        examples[row] = Example(scan.source.indices[row], str(name), _png(batch.load()))
    samples = [HardSample(float(points.score[trio[0]]), *(examples[row] for row in trio)) for trio in trios]
    return Hardest(scan.layer, step, len(scan.classes), samples)
