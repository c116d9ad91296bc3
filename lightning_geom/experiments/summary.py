"""What the terminal shows at the end of a job."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from lightning_geom import Snapshot

_COLUMNS = {
    "angle_ratio": "angle\nratio",
    "closest_inter_euclidean_ratio": "closest\ninter ratio",
    "farthest_intra_euclidean_ratio": "farthest\nintra ratio",
    "mean_width_normalized": "normalised\nmean width",
    "knn_accuracy": "neighbour\naccuracy",
}


def print_table(title: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(title=title, title_justify="left", box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for column in columns:
        table.add_column(column, overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = 160
    console.print(table)


def print_layers(history: list[Snapshot]) -> None:
    """The first measurement beside the last."""
    shown = history[:1] + history[1:][-1:]
    last = shown[-1].scalars
    present = list(dict.fromkeys(name for row in last.values() for name in row))
    names = [name for name in _COLUMNS if name in present] or present[: len(_COLUMNS)]

    def cell(layer: str, name: str) -> str:
        return " > ".join(f"{s.scalars[layer][name]:.2f}" for s in shown if name in s.scalars.get(layer, {}))

    print_table(
        f"Geometry at step {' > '.join(str(snapshot.step) for snapshot in shown)}",
        ["layer", *(_COLUMNS.get(name, name) for name in names)],
        ([layer, *(cell(layer, name) for name in names)] for layer in last),
    )
