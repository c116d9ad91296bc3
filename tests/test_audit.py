"""The audit: planted faults in small data, its formulas against references, bad input, and its outputs."""

import csv
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.distance import cdist
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from lightning_geom import BoundaryScan, GeometryWarning, audit, functional
from lightning_geom._errors import ProbeError
from lightning_geom.auditing import effort
from lightning_geom.functional import _nearest
from lightning_geom.functional._shards import Shard
from lightning_geom.reporting import load_run
from tests import models as m
from tests import reference
from tests.browsing import browser, opened  # noqa: F401  A fixture.
from tests.test_app import train  # noqa: F401  A fixture.


def blobs(sizes=(100, 100, 100), seed=0, distance=6.0):
    y = torch.cat([torch.full((size,), label) for label, size in enumerate(sizes)])
    seeded = torch.Generator().manual_seed(seed)
    y = y[torch.randperm(len(y), generator=seeded)]
    return torch.randn(len(y), 8, generator=seeded) + distance * torch.eye(8)[y], y


def network(outputs=3):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 40), nn.ReLU(), nn.Linear(40, 24), nn.ReLU(), nn.Linear(24, outputs))


def run(data, net=None, **options):
    return audit(net or network(), data, verbose=False, **options)


def flagged(result, column):
    samples = result.samples
    return [
        (split, index)
        for split, index, flag in zip(samples["split"], samples["index"], samples[column], strict=True)
        if flag
    ]


def spoiled():
    (x, y), (u, v) = blobs(), blobs((40, 40, 40), seed=1)
    y[[3, 30, 90, 150, 200, 280]] = (y[[3, 30, 90, 150, 200, 280]] + 1) % 3
    x[250], y[250] = x[10], y[10]
    x[251], y[251] = x[11] + 1e-3, y[11]
    u[5], v[5] = x[20] + 1e-3, y[20]
    u[6], v[6] = x[10], y[10]
    return {"train": (x, y), "test": (u, v)}


def test_planted_faults_and_nothing_else_are_flagged():
    data = spoiled()
    result = run(data)
    samples = result.samples
    assert samples["index"] == [*range(300), *range(120)] and samples["split"] == ["train"] * 300 + ["test"] * 120
    assert samples["label"] == [*data["train"][1].tolist(), *data["test"][1].tolist()]
    assert flagged(result, "is_label_error") == [("train", index) for index in (3, 30, 90, 150, 200, 280)]
    assert samples["suggested_label"][3] == blobs()[1][3] and samples["suggested_class"][3] == str(int(blobs()[1][3]))
    assert all(ours != theirs for ours, theirs in zip(samples["suggested_label"], samples["label"], strict=True))
    assert flagged(result, "is_duplicate") == [("train", index) for index in (10, 11, 250, 251)]
    assert flagged(result, "is_leak") == [("test", 5), ("test", 6)]
    partners = [(samples["duplicate_split"][row], samples["duplicate_index"][row]) for row in (10, 251, 305, 306, 20)]
    assert partners == [("train", 250), ("train", 11), ("train", 20), ("train", 10), ("", -1)]
    assert "train: 300 samples, 6 likely label errors, 4 duplicates" in str(result) and "test[5] " in str(result)
    features = reference.rows(network()[:4](data["test"][0]))
    np.testing.assert_allclose(
        samples["score"][300:], reference.boundary_scores(features, data["test"][1].numpy()), rtol=1e-4
    )


def test_the_search_is_exact_across_blocks(monkeypatch):
    monkeypatch.setattr(_nearest, "_KEYS", 700)
    x = torch.randn(2000, 40)
    x[7] = x[1500] + 1e-4
    shard = Shard.whole(2000, x.device)
    found = _nearest.nearest_neighbours(shard, x, shard.numbers, 20, lambda _: None)
    distances = cdist(x, x) + np.diag(np.full(2000, np.inf))
    np.testing.assert_allclose(found.distances, np.sort(distances)[:, :20], rtol=1e-4)
    assert (found.numbers[:, 0].numpy() == distances.argmin(1)).all()


def test_many_classes_and_the_functions_on_embeddings():
    y = torch.arange(2000) % 50
    x = torch.randn(2000, 64) + 7 * torch.eye(64)[y]
    wrong = torch.rand(2000) < 0.1
    names = [f"class {label}" for label in y.where(~wrong, (y + torch.randint(1, 50, y.shape)) % 50).tolist()]
    found = functional.label_errors([x, x.tanh()], names)
    assert ((found.probability > 0.5) != wrong).sum() <= 3
    assert sum(name != f"class {label}" for name, label in zip(found.suggested, y.tolist(), strict=True)) <= 3
    x[100:130] = x[0]  # More copies than the search has neighbours.
    assert (functional.near_duplicates(x) >= 0).nonzero().flatten().tolist() == [0, *range(100, 130)]
    with pytest.raises(ValueError, match="one row per sample"):
        functional.label_errors(x, names[1:])


def test_confused_classes():
    x, y = blobs((200, 200, 200))
    x[y == 2] += 5 * (torch.eye(8)[1] - torch.eye(8)[2])
    first, *others = run((x, y)).confused_classes
    assert (first.first, first.second) == (1, 2) and first.count > 50 > 10 * sum(pair.count for pair in others)


@pytest.mark.parametrize("sizes", [(400, 400, 30, 3, 2), (900, 20, 10)])
def test_small_classes_are_no_errors_and_errors_in_large_ones_are_found(sizes):
    x, y = blobs(sizes)
    assert flagged(run((x, y)), "is_label_error") == []
    wrong = (y == 0).nonzero()[:8, 0]
    y[wrong] = 1
    assert [index for _, index in flagged(run((x, y)), "is_label_error")] == wrong.tolist()


def test_rows_that_know_nothing_flag_nothing_and_say_so():
    result = run(blobs((200, 200, 200), distance=0))
    assert (
        flagged(result, "is_label_error") == [] and "predict only" in str(result) and "none is flagged" in str(result)
    )


@pytest.mark.parametrize(
    ("labels", "remark"),
    [(None, "has no labels"), (torch.zeros(300).long(), "Every label is 0"), (torch.randn(300), "numbers to predict")],
)
def test_without_classes_copies_are_still_found(labels, remark):
    x = spoiled()["train"][0]
    result = run(x if labels is None else (x, labels))
    assert len(flagged(result, "is_duplicate")) == 4 and remark in str(result)
    assert "is_label_error" not in result.samples and result.confused_classes == []


def test_a_set_that_is_all_copies_and_a_set_of_two():
    assert all(run((torch.ones(60, 8), torch.arange(60) % 2)).samples["is_duplicate"])
    assert run((torch.randn(2, 8), torch.arange(2))).samples["is_duplicate"] == [False, False]


class Flawed(TensorDataset):
    def __getitem__(self, index):
        if index in (0, 77):
            raise OSError("truncated file")
        x, y = super().__getitem__(index)
        return x[:5] if index == 120 else x, y


def test_one_bad_sample_never_loses_the_audit():
    class Picky(nn.Sequential):
        def forward(self, x):
            assert not (x > 100).any(), "out of range"
            return super().forward(x)

    x, y = spoiled()["train"]
    x[40, 0], x[200, 1] = math.nan, 1000
    with pytest.warns(GeometryWarning, match="5 samples, the first at index 0 .OSError: truncated file"):
        result = run(Flawed(x, y), Picky(*network()))
    problems = {index: text for index, text in enumerate(result.samples["problem"]) if text}
    assert list(problems) == [0, 40, 77, 120, 200] and "NaN" in problems[40] and "out of range" in problems[200]
    assert [index for _, index in flagged(result, "is_label_error")] == [3, 30, 90, 150, 280]
    assert result.samples["duplicate_index"][251] == 11 and result.samples["label"][77] is None


def test_texts_of_many_lengths_are_refused_with_advice_that_works():
    datasets, transformers = pytest.importorskip("datasets"), pytest.importorskip("transformers")
    config = transformers.BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=2, intermediate_size=32)
    torch.manual_seed(0)
    net, texts = transformers.BertModel(config), [torch.randint(1, 50, (5 + k % 7,)).tolist() for k in range(60)]
    texts[9] = texts[2]

    def table(length):
        padded = [ids + [0] * (length - len(ids)) for ids in texts]
        masks = [[int(token > 0) for token in ids] for ids in padded]
        return datasets.Dataset.from_dict({"input_ids": padded, "attention_mask": masks})

    with pytest.raises(ProbeError, match=r'Most samples do not fit into one batch.*padding="max_length"'):
        run(table(0), net)
    assert flagged(run(table(12), net), "is_duplicate") == [("data", 2), ("data", 9)]


@pytest.mark.parametrize(
    ("label", "remark"), [(-1, "Of 120 samples without a label"), (7, "only its copies"), (0, "placeholders")]
)
def test_a_split_with_placeholders_for_labels(label, remark):
    data = spoiled()
    result = run(data | {"test": (data["test"][0], torch.full((120,), label))})
    assert remark in str(result) and flagged(result, "is_leak") == [("test", 5), ("test", 6)]
    assert any(split == "test" for split, _ in flagged(result, "is_label_error")) == (label == 0)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 2))


def test_splits_of_different_shape():
    y = torch.arange(40) % 2
    with pytest.warns(GeometryWarning, match="splits differ in shape: input has a width of 192 in 'a' and 432 in 'b'"):
        result = run({"a": (torch.randn(40, 3, 8, 8), y), "b": (torch.randn(40, 3, 12, 12), y)}, convnet())
    assert len(result.samples["index"]) == 80
    with pytest.raises(ValueError, match="Could not run"):
        run({"train": blobs(), "test": (torch.randn(40, 5), y)})


def test_augmented_data_get_a_warning():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            return x + 0.1 * torch.randn(8), y

    state = torch.get_rng_state()
    with pytest.warns(GeometryWarning, match="'train' are augmented"):
        audit(nn.Sequential(nn.Tanh()), {"train": Noisy(*blobs())}, verbose=False)
    assert torch.get_rng_state().equal(state)


def test_a_set_too_large_to_search_is_scored_by_the_ridge(monkeypatch):
    monkeypatch.setitem(effort.MOST_SEARCH_WORK, "cpu", 1e6)
    with pytest.warns(GeometryWarning, match="linear fits alone"):
        result = run(spoiled())
    assert len(flagged(result, "is_label_error")) == 6 and flagged(result, "is_leak") == [("test", 6)]
    assert math.isnan(result.samples["score"][0])


def test_limits_and_the_estimate(capsys):
    with pytest.raises(ValueError, match=r"above the limit.*fewer `layers`"):
        run(blobs(), max_memory_gib=1e-4)
    with pytest.raises(ValueError, match="map-style"):
        run(m.Stream())
    with pytest.raises(TypeError, match="`show_fn` must take"):
        run(blobs(), show_fn=lambda index: index)
    audit(network(), blobs())
    assert "Auditing 300 samples at input, 1, 3 will take a few seconds" in capsys.readouterr().err


ATTACK = "=1+1</q><img src=x onerror=alert(1)>"


class Texts(Dataset):
    classes = (ATTACK, "plain")

    def __init__(self):
        seeded = torch.Generator().manual_seed(0)
        self.texts = [
            " ".join(f"w{word + 20 * (k % 2)}" for word in torch.randint(20, (6 + k % 5,), generator=seeded).tolist())
            for k in range(80)
        ]
        self.texts[70] = self.texts[2].upper() + " !"
        self.texts[71] = self.texts[3] = f"{self.texts[3]} {ATTACK}"

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        return {"text": self.texts[index], "label": index % 2}


def text_loader():
    def collate(rows):
        ids = [torch.tensor([1 + sum(word.encode()) * len(word) % 97 for word in row["text"].split()]) for row in rows]
        return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor([row["label"] for row in rows])

    return DataLoader(Texts(), 16, collate_fn=collate)


@pytest.mark.browser
@pytest.mark.parametrize("width", [1280, 380])
def test_texts_and_names_stay_text_in_the_page_and_the_table(browser, width):  # noqa: F811
    net = nn.Sequential(nn.Embedding(100, 16, padding_idx=0), nn.Linear(16, 16), nn.Tanh())
    result = run(text_loader(), net, dirpath="audit")
    assert [index for _, index in flagged(result, "is_duplicate")] == [2, 3, 70, 71]
    with Path("audit/samples.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == list(result.samples) and rows[0]["class"] == f"'{ATTACK}" and len(rows) == 80
    assert load_run("audit").audit == result.summary
    with opened(browser, "audit/report.html", width, is_interactive=False) as page:
        assert page.locator("h2").first.inner_text().startswith("Audit") and page.locator(".audit img").count() == 0
        assert page.locator(".pair.flagged").count() == 2 and ATTACK in page.inner_text(".pair.flagged >> nth=1")


def test_show_fn_and_class_names():
    options = {"class_names": ["ant", "bee", "cat"]}
    card = run(spoiled(), show_fn=lambda batch, index: batch[0][index].view(2, 4), **options).summary.labels[0]
    assert card.sample.png and {card.sample.label, card.suggested} < {"ant", "bee", "cat"} and len(card.neighbours) == 3
    assert "ZeroDivisionError" in run(blobs(), show_fn=lambda batch, index: 1 / 0).summary.labels[0].sample.text


def test_a_scan_gives_the_audit_of_training_and_validation_data():
    data, model, scan = spoiled(), m.Plain(network()), BoundaryScan(strict=True)
    m.make_trainer(scan).fit(model, m.loader(data["train"], 32, shuffle=True), m.loader(data["test"], 32))
    expected = run({"train": m.loader(data["train"], 32), "validation": m.loader(data["test"], 32)}, model)
    for name, column in expected.samples.items():
        assert scan.result.samples[name] == pytest.approx(column, abs=1e-6), name
    assert flagged(scan.result, "is_leak") == [("validation", 5), ("validation", 6)]
    page = (scan.dirpath / "report.html").read_text()
    assert page.index("<h2>Audit") < page.index("<h2>Hardest") and (scan.dirpath / "samples.csv").exists()


def test_on_a_device(device):
    expected, found = run(spoiled()).samples, run(spoiled(), network().to(device)).samples
    for name in ("is_label_error", "is_leak", "duplicate_index", "label_error_probability"):
        assert found[name] == pytest.approx(expected[name], abs=1e-3), name


def test_one_command_for_a_folder_with_no_splits(train, capsys):  # noqa: F811
    pictures = np.random.default_rng(0).integers(0, 128, (24, 20, 20, 3), dtype=np.uint8)
    pictures[23] = pictures[1]
    for number, picture in enumerate(pictures):
        (folder := Path("photos", ("dark", "light")[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture + 120 * (number % 2)).save(folder / f"{number:02}.png")
    Path("photos/dark/00.png").write_bytes(b"no picture")
    with pytest.warns(GeometryWarning, match="Cannot read the image"):
        out = train("experiment=audit data.root=photos init=he model.input_size=32", builtin_data=False)
    assert "'light/23.png'" in capsys.readouterr().out
    (pair,) = [pair for pair in load_run(out / "audit").audit.duplicates if pair.is_flagged]
    assert {pair.sample.file, pair.other.file} == {"light/01.png", "light/23.png"} and pair.sample.png
