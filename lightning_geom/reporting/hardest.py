"""A boundary scan as a table, and its hardest samples as pictures."""

import base64
import io
import math
from itertools import islice
from typing import Any

from PIL import Image

from lightning_geom.measurement.scanning import Scan
from lightning_geom.probing.samples.batches import main_field, primary, tensors
from lightning_geom.reporting.files import csv_text, replace_file
from lightning_geom.reporting.locations import Location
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
_NAME_COLUMNS = ("file", "class", "closest_inter_file", "closest_inter_class")


def _class_name(scan: Scan, row: int) -> str:
    label, names = scan.classes[row], scan.source.class_names()
    return str(names[label] if isinstance(label, int) and 0 <= label < len(names) else label)


def write_boundary_points(folder: Location, scan: Scan) -> None:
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
    table: list[tuple[Any, ...]] = [_COLUMNS, *rows]
    if scan.source.file_name(indices[0]) is not None:
        files = [*map(scan.source.file_name, indices[:-1]), ""]
        names = [*(_class_name(scan, row) for row in range(len(scan.classes))), ""]
        named = [(files[k], names[k], files[near_row[k]], names[near_row[k]]) for k in scan.order]
        table = [row + more for row, more in zip(table, [_NAME_COLUMNS, *named], strict=True)]
    replace_file(folder / "boundary_points.csv", csv_text(table))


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
    examples = {}
    for row, batch in zip(rows, list(scan.source.read([[scan.source.indices[row]] for row in rows])), strict=True):
        index, name = scan.source.indices[row], _class_name(scan, row).encode(errors="backslashreplace").decode()
        examples[row] = Example(index, name, _png(batch.load()))
    samples = [HardSample(float(points.score[trio[0]]), *(examples[row] for row in trio)) for trio in trios]
    return Hardest(scan.layer, step, len(scan.classes), samples)
