"""Train the runs of one half that are not in the folder yet, and score the findings of all of them."""

import argparse
import json
import logging
import warnings
from pathlib import Path

import torch
from lightning.pytorch import seed_everything

from benchmarks.faults import healthy, planted
from benchmarks.faults.data import Data
from benchmarks.faults.networks import HALVES, Half
from benchmarks.faults.planted import Expected
from benchmarks.faults.training import train
from lightning_geom import Finding
from lightning_geom.reporting import Run, load_run


def _train_all(half: Half, data: Data, out: Path) -> list[Path]:
    folders = []
    for number, (build, change) in enumerate([*planted.cases(half), *healthy.cases(half)]):
        folders.append(folder := out / f"{change.__name__}-{getattr(build, 'func', build).__name__}")
        if not (folder / "expected.json").exists():
            seed_everything(half.seed + number, verbose=False)
            expected = change(run := build(data))
            train(run, folder)
            (folder / "expected.json").write_text(json.dumps(expected))
    return folders


def _is_named(expected: Expected, run: Run, findings: list[Finding]) -> bool:
    """In time is within two measurements of the first one after the fault was planted, however slowly it shows."""
    steps = [snapshot.step for snapshot in run.history if snapshot.step >= expected.onset][:3]
    return any(
        finding.kind in expected.kind.split()
        and all(name == expected.layer or name.startswith(f"{expected.layer or 'net'}.") for name in finding.layers[:1])
        and expected.onset <= finding.step <= steps[-1]
        for finding in findings
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("half", choices=list(HALVES))
    parser.add_argument("data", type=Path, help=Data.__doc__)
    parser.add_argument("--out", type=Path, default=Path("outputs/faults"))
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    named, single, alarms = [], [], []
    for folder in _train_all(HALVES[arguments.half], Data(arguments.data), arguments.out / arguments.half):
        run, expected = load_run(folder), json.loads((folder / "expected.json").read_text())
        findings = run.findings
        if expected is None:
            alarms.append(bool(findings))
        else:
            named.append(_is_named(Expected(*expected), run, findings))
            single.append(len(findings) == 1)
        verdict = ("FALSE ALARM" if findings else "quiet") if expected is None else "named" if named[-1] else "MISSED"
        print(f"{verdict:12}{folder.name:52}", "; ".join(f"{f.title}, step {f.step}" for f in findings))
    print(f"\nFaults named: {sum(named)} of {len(named)}. With exactly one finding: {sum(single)}.")
    print(f"Healthy runs with a finding: {sum(alarms)} of {len(alarms)}.")


if __name__ == "__main__":
    main()
