"""Short names that still tell layers, or runs, apart."""

import re
from collections.abc import Sequence

_GAP = "…"


def _joined(parts: Sequence[str], kept: Sequence[bool]) -> str:
    return re.sub(
        rf"\.?{_GAP}[.{_GAP}]*", _GAP, ".".join(p if keep else _GAP for p, keep in zip(parts, kept, strict=True))
    )


def short_names(names: Sequence[str], limit: int = 24) -> dict[str, str]:
    """Drop the parts of long paths that the most names share, while all stay different. Numbers always stay."""
    paths = {name: name.split(".") for name in names}
    shared = sorted({p for parts in paths.values() for p in parts[:-1] if not p.isdigit()})
    shared.sort(key=lambda part: -sum(part in parts for parts in paths.values()))
    short, dropped = {name: name for name in names}, set()
    for part in shared:
        dropped.add(part)
        tried = {
            name: _joined(parts, [p not in dropped for p in parts[:-1]] + [True])
            if len(short[name]) > limit
            else short[name]
            for name, parts in paths.items()
        }
        if len(set(tried.values())) == len(paths):
            short = tried
        else:
            dropped.remove(part)
    cut = {name: _cut(text, limit) for name, text in short.items()}
    return {name: text if list(cut.values()).count(text) == 1 else short[name] for name, text in cut.items()}


def _cut(text: str, limit: int) -> str:
    half = (limit - 1) // 2
    return text if len(text) <= limit else text[:half] + _GAP + text[-half:]


def distinct_names(names: Sequence[str], folders: Sequence[str]) -> list[str]:
    """Runs of one name get the parts in which their folders differ, or else their number."""
    found = []
    for number, (name, folder) in enumerate(zip(names, folders, strict=True)):
        twins = [re.split(r"[/\\]", other) for same, other in zip(names, folders, strict=True) if same == name]
        own = [part for part in re.split(r"[/\\]", folder) if not all(part in twin for twin in twins)]
        found.append(name if len(twins) == 1 else f"{name} ({'/'.join(own)})" if own else f"{name} #{number + 1}")
    return [name if found.count(name) == 1 else f"{name} #{number + 1}" for number, name in enumerate(found)]
