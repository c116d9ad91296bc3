"""Where the tokens lie in each layer: the positions of a sequence, the pixels of a map, frames or nodes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from lightning_geom._errors import ProbeError
from lightning_geom.probing.layers.survey import Survey
from lightning_geom.probing.layers.taps import Tap

# Class and register tokens, which come before the patches.
_SPECIAL_TOKENS = 8

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Grid:
    """`axes` hold the positions, and all others the features. One axis may hold the `patches` of a map, row by row."""

    axes: tuple[int, ...]
    patches: Shape = ()
    special_tokens: int = 0

    @property
    def rank(self) -> int:
        return len(self.patches or self.axes)

    def sizes(self, shape: Shape) -> Shape:
        return self.patches or tuple(shape[axis] for axis in self.axes)

    def features(self, shape: Shape) -> int:
        return math.prod(size for axis, size in enumerate(shape) if axis and axis not in self.axes)

    def arrange(self, tensor: Tensor) -> Tensor:
        """The samples, then the positions, then the features."""
        tensor = tensor.movedim(self.axes, tuple(range(1, 1 + len(self.axes))))
        if not self.patches:
            return tensor
        if tensor.shape[1] != self.special_tokens + math.prod(self.patches):
            raise ProbeError('The number of patches varies. For `points="tokens"`, pass images of one size.')
        return tensor[:, self.special_tokens :].unflatten(1, self.patches)


def arranged_shapes(survey: Survey, tap: Tap) -> list[Shape]:
    """The shapes in the trials, as a `Reader` hands them on."""
    shapes = [list(shape) for shape in survey.shapes(tap.place, tap.layout)]
    for shape in shapes if tap.token_axis is not None else ():
        shape.insert(1, shape.pop(tap.token_axis or 1))
    return [tuple(shape) for shape in shapes]


def _own_grid(tap: Tap, shape: Shape) -> Grid | None:
    if tap.token_axis is not None:
        return Grid((1,)) if tap.mask is None or tap.mask.per_sample == 1 else None
    axes = tuple(axis for axis in range(1, len(shape)) if axis != tap.unit_axis)
    is_one_position = all(shape[axis] == 1 for axis in axes)
    return None if is_one_position or tap.layout.kind in ("folded", "interleaved") else Grid(axes)


def _patch_grids(survey: Survey, image: Shape) -> Iterator[Shape]:
    """The sizes of the maps that the pass made, and then those of square patches."""
    for value in map(survey.value, survey.places):
        if value.lineage.channels_first and len(value.shape) == 2 + len(image):
            yield value.shape[2:]
    for patch in range(1, min(image) + 1):
        if not any(size % patch for size in image):
            yield tuple(size // patch for size in image)


def _as_patches(survey: Survey, image: Shape, grid: Grid, length: int) -> Grid | None:
    fitting = [sizes for sizes in _patch_grids(survey, image) if 0 <= length - math.prod(sizes) <= _SPECIAL_TOKENS]
    patches = max((sizes for sizes in fitting if math.prod(sizes) > 1), key=math.prod, default=None)
    return None if patches is None else Grid(grid.axes, patches, length - math.prod(patches))


def find_grids(survey: Survey, source: Tap, layers: Sequence[Tap]) -> dict[str, Grid]:
    """Of an input and of those of its layers in which its tokens can be found again."""
    shapes = {tap.name: arranged_shapes(survey, tap)[-1] for tap in (source, *layers)}
    whole = shapes[source.name]
    folded = [shapes[tap.name][1] for tap in layers if tap.layout.kind in ("folded", "interleaved")]
    if source.token_axis is None and len(whole) > 2 and whole[1] in folded:  # The frames go through one by one.
        return {name: Grid((1,)) for name, shape in shapes.items() if len(shape) > 2 and shape[1] == whole[1]}

    first = _own_grid(source, whole)
    if first is None and len(whole) == 2 and any(survey.value(tap.place).lineage.channels_first for tap in layers):
        first = Grid((1,))  # Raw audio.
    if first is None:
        return {}
    grids = {source.name: first}
    for tap in layers:
        grid = _own_grid(tap, shapes[tap.name])
        if grid is not None and grid.rank == 1 and first.rank > 1 and tap.token_axis is None:
            grid = _as_patches(survey, first.sizes(whole), grid, *grid.sizes(shapes[tap.name]))
        # Without a mask of its own, a share of a padded sequence would not be the same place.
        has_lost_mask = source.mask is not None and source.mask.rule != "all" and tap.token_axis is None
        if grid is not None and grid.rank == first.rank and not has_lost_mask:
            grids[tap.name] = grid
    return grids
