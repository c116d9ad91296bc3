"""Short, unique display names for layers and runs."""

import re
from collections import Counter
from collections.abc import Sequence

_ELLIPSIS = "…"


def _without_parts(name: str, dropped: set[str]) -> str:
    """Replace each stretch of `dropped` parts of a dotted name by one ellipsis. The last part always stays."""
    *parents, last = name.split(".")
    parts = [_ELLIPSIS if part in dropped else part for part in parents]
    # The dots next to an ellipsis go too.
    return re.sub(rf"\.?{_ELLIPSIS}[.{_ELLIPSIS}]*", _ELLIPSIS, ".".join([*parts, last]))


def _truncate_middle(text: str, max_length: int) -> str:
    if len(text) <= max_length:
        return text
    half = (max_length - 1) // 2
    return text[:half] + _ELLIPSIS + text[-half:]


def short_names(names: Sequence[str], max_length: int = 24) -> dict[str, str]:
    """Return a short and unique name for each dotted module name.

    The parts that occur in the most names are dropped first, since they say the least. Indices are never dropped.
    A name that is still too long loses its middle, unless it would then equal another.
    """
    parts_by_name = {name: name.split(".") for name in names}
    frequency = Counter(part for parts in parts_by_name.values() for part in set(parts))
    droppable = {part for parts in parts_by_name.values() for part in parts[:-1] if not part.isdigit()}

    short = {name: name for name in names}
    dropped: set[str] = set()
    for part in sorted(droppable, key=lambda part: (-frequency[part], part)):
        shorter = dict(short)
        for name in short:
            if len(short[name]) > max_length:
                shorter[name] = _without_parts(name, dropped | {part})
        if len(set(shorter.values())) == len(shorter):
            short = shorter
            dropped.add(part)

    truncated = {name: _truncate_middle(text, max_length) for name, text in short.items()}
    uses = Counter(truncated.values())
    return {name: text if uses[text] == 1 else short[name] for name, text in truncated.items()}


def distinct_names(names: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Return a unique name for each run. A run without a folder has "" in `folders`.

    Runs with equal names get the parts in which their folders differ, or else their position in the list.
    """
    paths = [re.split(r"[/\\]", folder) for folder in folders]
    renamed = []
    for number, (name, path) in enumerate(zip(names, paths, strict=True), start=1):
        same_name_paths = [other for other_name, other in zip(names, paths, strict=True) if other_name == name]
        differing = [part for part in path if not all(part in other for other in same_name_paths)]
        if len(same_name_paths) == 1:
            renamed.append(name)
        elif differing:
            renamed.append(f"{name} ({'/'.join(differing)})")
        else:
            renamed.append(f"{name} #{number}")
    # The same folder may have been given twice.
    return [name if renamed.count(name) == 1 else f"{name} #{number}" for number, name in enumerate(renamed, start=1)]
