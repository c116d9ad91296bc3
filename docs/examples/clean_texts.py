"""Audit CSV files with the columns `text` and `category`, such as Banking77's, and write cleaned copies.

The first file holds the training data.
"""

import csv
import sys
from itertools import count
from pathlib import Path
from typing import Any

import pandas as pd
from torch.utils.data import DataLoader
from transformers import AutoModel, AutoTokenizer

from lightning_geom import audit

NAME = "sentence-transformers/all-MiniLM-L6-v2"
COLUMNS = ["text", "category"]
ADVICE = 'Save it as "CSV UTF-8", with the header in its first row and quotes around any text that holds a comma.'
NO_LABEL = ""


def read_table(path: Path) -> pd.DataFrame:
    """Return a file's cells as they were written, or exit with the reason why it cannot be read."""
    try:
        # Without `header=None`, a row with a cell too many would make the first column an index in silence.
        cells = pd.read_csv(
            path, sep=None, engine="python", encoding="utf-8-sig", header=None, dtype=str, na_filter=False
        )
    except (OSError, ValueError, csv.Error) as error:
        sys.exit(f"Cannot read {path}: {str(error).strip()}. {ADVICE}")
    table = cells[1:].fillna("").set_axis(cells.iloc[0], axis=1)
    table = table[(table != "").any(axis=1)]
    names = [name.strip().lower() for name in table.columns]
    if any(names.count(name) != 1 for name in COLUMNS):
        sys.exit(f"{path} must have one column `text` and one `category`, but has {list(table.columns)}. {ADVICE}")
    if len(table) < 2:
        sys.exit(f"{path} must have at least two rows below its header.")
    return table


def examples(table: pd.DataFrame) -> list[dict[str, str]]:
    columns = table.rename(columns=lambda name: name.strip().lower())
    return [{"text": text, "category": name.strip()} for text, name in zip(*map(columns.get, COLUMNS), strict=True)]


def main(*files: Path, out: Path = Path("outputs/clean-texts")) -> Any:
    if not files or len({path.resolve() for path in files}) < len(files):
        sys.exit("Give one or more different CSV files, the training data first.")
    stems = [path.stem for path in files]
    names = stems if len(set(stems)) == len(stems) else [f"{k}-{stem}" for k, stem in enumerate(stems, 1)]
    tables = dict(zip(names, map(read_table, files), strict=True))
    rows = {name: examples(table) for name, table in tables.items()}
    classes = sorted({row["category"] for split in rows.values() for row in split} - {NO_LABEL})
    numbers = {NO_LABEL: -100} | {name: number for number, name in enumerate(classes)}
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModel.from_pretrained(NAME)

    def collate(batch: list[dict[str, str]]) -> dict[str, Any]:
        tokens = tokenizer([row["text"] for row in batch], padding=True, truncation=True, return_tensors="pt")
        return {**tokens, "labels": [numbers[row["category"]] for row in batch]}

    loaders = {name: DataLoader(split, 64, collate_fn=collate) for name, split in rows.items()}
    result = audit(model, loaders, dirpath=out, class_names=classes)
    print(result)
    for name, kept in result.keep().items():
        paths = (out / f"{name}-cleaned{f'-{k}' if k > 1 else ''}.csv" for k in count(1))
        tables[name].iloc[kept].to_csv(path := next(path for path in paths if not path.exists()), index=False)
        print(f"{path}: {len(kept):,} of {len(tables[name]):,} rows")
    return result


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
