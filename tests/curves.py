import csv
from pathlib import Path


def csv_curves(logger):
    with Path(logger.log_dir, "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return {key: {int(row["step"]): float(row[key]) for row in rows if row[key]} for key in rows[0]}
