"""The page of warnings has every warning, and its fixes run."""

import ast
import itertools
import re
import uuid
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Subset, TensorDataset

import lightning_geom
from lightning_geom import GeometryMonitor, GeometryWarning, Tracker
from tests import models as m

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/warnings.md").read_text(encoding="utf-8")
ENTRIES = re.findall(r"((?:^### .*\n\n)+)(?s:.*?)```python\n((?s:.*?))```", PAGE, re.MULTILINE)
HEADINGS = re.findall(r"^### (.*)", PAGE, re.MULTILINE)
# These pass on a text that another call gives, or that `errors.unknown` builds.
PASSING_ON = ("faults.py", "complaint", "action")


def fragments(heading):
    return [part.strip(" :") for part in heading.replace("failed:", "…").split("…") if len(part.strip(" :")) > 6]


def words_of(node, module, depth=3):
    """The strings in an expression, and in whatever its names are assigned."""
    strings = [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]
    for name in {part.id for part in ast.walk(node) if isinstance(part, ast.Name)} if depth else ():
        assigned = [
            each for each in ast.walk(module) if isinstance(each, ast.Assign) and ast.unparse(each.targets[0]) == name
        ]
        for latest in sorted((each for each in assigned if each.lineno < node.lineno), key=lambda each: each.lineno)[
            -1:
        ]:
            strings.append(words_of(latest.value, module, depth - 1))
    return " ".join(strings)


def warning_sites():
    for file in (ROOT / "lightning_geom").rglob("*.py"):
        module = ast.parse(file.read_text(encoding="utf-8"))
        for call in (node for node in ast.walk(module) if isinstance(node, ast.Call) and node.args):
            name = ast.unparse(call.func)
            if re.search(r"^Note$|faults.report$|tolerating$|(faults.|self._)on_all_ranks$|^left_out.append$", name):
                text = call.args[-1 if "on_all_ranks" in name else 0]
                if file.name not in PASSING_ON and ast.unparse(text) not in PASSING_ON:
                    yield f"{file.name}:{call.lineno}", words_of(text, module)


def test_every_warning_has_its_text_on_the_page():
    sites, known = dict(warning_sites()), [fragments(heading) for heading in HEADINGS]
    missing = {
        site: words for site, words in sites.items() if not any(all(p in words for p in parts) for parts in known)
    }
    assert len(sites) > 60 and all(known) and missing == {}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(12, 8), nn.Linear(8, 3)
        self.encoder = nn.Sequential(nn.Linear(8, 8), nn.Tanh())

    def forward(self, ids):
        return self.head(self.encoder(self.embedding(ids))[:, 0])


class Model(m.Plain):
    def __init__(self):
        super().__init__(Net())

    def forward(self, ids, condition=None):
        return self.net(ids) + (0 if condition is None else condition[:, None])


def texts(padded=False):
    ids = torch.randint(1, 12, (60, 7))
    return TensorDataset(
        ids * (torch.arange(7) < 3 + torch.arange(60)[:, None] % 5) if padded else ids, torch.arange(60) % 3
    )


def run_fix(code, model, data):
    """Run a block of the page, and then a fit with the callbacks and the model that it leaves."""
    given = {"model": model, "train_set": data, "val_set": data, "Model": Model}
    names = {name: getattr(lightning_geom, name) for name in lightning_geom.__all__}
    names |= given | {"torch": torch, "F": F, "Subset": Subset, "uuid": uuid, "warnings": warnings}
    exec(code, names)
    monitor = names.get("monitor") or GeometryMonitor(report=False)
    monitor._writes_report = False
    callbacks = [monitor, *([names["scan"]] if "scan" in names else [])]
    m.make_trainer(*callbacks, max_epochs=1).fit(names["model"], DataLoader(data, 20))
    assert [snapshot.step for snapshot in monitor.history] == [0, 3]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*seems to have memorised")
@pytest.mark.parametrize("code", dict.fromkeys(code for _, code in ENTRIES), ids=lambda code: code[:70])
def test_each_fix_runs_without_a_warning(code):
    for name in "ab":
        Tracker(Net(), texts(), dirpath=f"outputs/{name}", report=False).measure()
    run_fix(code, Model(), texts())


class Noisy(Model):
    def training_step(self, batch, _):
        hidden = self.net.embedding(batch[0])
        return F.cross_entropy(self.net.head(self.net.encoder(hidden + torch.randn_like(hidden)).mean(1)), batch[1])


count_call = m.spy(itertools.count(1).__next__)


class Stateful(Model):
    def training_step(self, batch, _):
        hidden = self.net.embedding(batch[0]) + count_call() / 100
        return F.cross_entropy(self.net.head(self.net.encoder(hidden)[:, 0]), batch[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "kind", "padded"),
    [
        ("looks like padding", Model, True),
        ("draws random numbers", Noisy, False),
        ("same batch gives other", Stateful, False),
    ],
)
def test_a_fix_ends_its_warning(words, kind, padded):
    (code,) = [code for headings, code in ENTRIES if words in headings]
    with pytest.warns(GeometryWarning, match=words):
        run_fix("", kind(), texts(padded))
    run_fix(code, kind(), texts(padded))
