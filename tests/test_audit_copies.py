"""What the audit takes for a copy: whole samples, and groups of any size."""

import math
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.sparse import coo_matrix
from scipy.sparse.csgraph import connected_components
from sklearn.datasets import load_digits, make_blobs, make_moons
from torch import nn
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from lightning_geom import GeometryWarning, functional
from lightning_geom.functional._groups import linked
from tests.test_audit import convnet, flagged, run


def digits():
    found = load_digits()
    return torch.tensor(found.data / 16).float(), torch.tensor(found.target)


def mlp(inputs=64, outputs=10):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(inputs, 96), nn.ReLU(), nn.Linear(96, 96), nn.ReLU(), nn.Linear(96, outputs))


def test_links_join_what_scipy_joins():
    first, second = torch.randint(500, (2, 400), generator=torch.Generator().manual_seed(0))
    _, components = connected_components(coo_matrix((np.ones(400), (first, second)), (500, 500)), directed=False)
    assert linked(torch.arange(500), first, second).tolist() == [list(components).index(k) for k in components]


@pytest.mark.parametrize(("frames", "others"), [(3, 0), (6, 0), (8, 0), (30, 0), (4, 1000), (30, 1000)])
def test_clips_are_found_as_groups(frames, others):
    (x, y), net = digits(), mlp()
    source = torch.cat([torch.arange(60).repeat(frames), torch.arange(100, 100 + others)])
    source = source[torch.randperm(len(source))]
    images, cut = x[source] + 0.004 * torch.randn(len(source), 64), len(source) * 4 // 5
    result = run({"train": (images[:cut], y[source[:cut]]), "test": (images[cut:], y[source[cut:]])}, net)
    assert result.samples["is_leak"][cut:] == torch.isin(source[cut:], source[:cut]).tolist()
    groups = torch.tensor(result.samples["duplicate_group"])
    assert all(len(groups[source == clip].unique()) == 1 for clip in range(60)) and (groups[source < 60] >= 0).all()
    assert len(groups[source < 60].unique()) >= 58 and (groups[source >= 60] >= 0).sum() <= 4
    assert result.summary.leaks[0].size >= frames and not any(map(math.isinf, result.samples["duplicate_score"]))


def test_one_large_group_and_slowly_drifting_frames():
    x, _ = digits()
    drift = x[1] + torch.linspace(0, 0.3, 40)[:, None] * (x[2] - x[1])
    rows = torch.cat([x[0] + 0.004 * torch.randn(300, 64), drift, x[3:]])
    partners = functional.near_duplicates([rows, mlp()[:2](rows).detach()])
    assert set(partners[1:300].tolist()) == {0} and set(partners[301:340].tolist()) == {300}
    assert (partners[340:] >= 0).sum() <= 4


@pytest.mark.parametrize("kind", ["moons", "two sources", "tight classes"])
def test_clusters_are_no_copies(kind):
    if kind == "moons":
        x, y = map(torch.tensor, make_moons(1500, noise=0.05, random_state=0))
    elif kind == "two sources":
        x, y = digits()
        x[:40] = 3 * torch.randn(40, 64, generator=torch.Generator().manual_seed(0))
    else:
        x, y = map(torch.tensor, make_blobs(1500, 64, centers=50, random_state=0))
    result = run((x.float(), y), mlp(x.shape[1], 50))
    assert len(flagged(result, "is_duplicate")) <= 4
    assert ("as close together as near copies" in str(result)) == (kind == "tight classes")


def encoder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(300, 32, padding_idx=0), nn.Linear(32, 32), nn.Tanh())


def sentences(count):
    words = np.random.default_rng(0).choice(list("abcdefghijklmnopqrstuvwxyz"), (count, 4, 5))
    return [" ".join(map("".join, sentence)) for sentence in words]


def text_loader(rows, tokens=lambda text: list(text.encode()), field="text"):
    def collate(batch):
        ids = [torch.tensor(tokens(row[field])) + 1 for row in batch]
        return nn.utils.rnn.pad_sequence(ids, batch_first=True), torch.tensor([row["label"] for row in batch])

    return DataLoader([row | {"label": k % 2} for k, row in enumerate(rows)], 16, collate_fn=collate)


def equal(result):
    return [row for row, score in enumerate(result.samples["duplicate_score"]) if score == math.inf]


DIFFERENT = [
    ("I write in C++", "I write in C#"),
    ("it changed by -50", "it changed by +50"),
    ("it costs 5 $", "it costs 5 £"),
    ("the answer is 5!", "the answer is 5"),
    ("add .5 of it", "add 5 of it"),
    ("यह दिन है", "यह दान है"),
    ("เขา กิน ข้าว", "เขา กิน ขาว"),
    ("that was great 🙂", "that was great 🙁"),
    ("c1ccccc1", "C1CCCCC1"),
]
SAME = [("Where is my card?", "where  is my card"), ("un café au lait", "un cafe\u0301 au lait.")]


def test_folding_keeps_every_sign_that_has_a_meaning():
    texts = [text for pair in SAME + DIFFERENT for text in pair] + sentences(40)
    rows = [{"id": f"q{number}", "text": text} for number, text in enumerate(texts)]
    assert equal(run(text_loader(rows), encoder())) == [0, 1, 2, 3]


@pytest.mark.parametrize("read", ["body", "path"])
def test_a_field_that_the_model_does_not_read_decides_nothing(read):
    texts = sentences(60)
    texts[52] = texts[7]
    rows = [{"title": f"note {number % 5}", read: text} for number, text in enumerate(texts)]
    assert equal(run(text_loader(rows, field=read), encoder())) == [7, 52]


@pytest.mark.parametrize(
    ("tokens", "hidden"),
    [
        (lambda text: list(text.encode()[:24]), [f"Answer the following question: {k}" for k in range(8)]),
        (lambda text: [min(ord(sign), 255) for sign in text], ["猫が好き", "犬が好き", "雨が降る"]),
    ],
    ids=["truncated", "unknown script"],
)
def test_texts_that_only_the_model_cannot_tell_apart(tokens, hidden):
    rows = [{"text": text} for text in [hidden[0], *hidden, *sentences(40)]]
    with pytest.warns(GeometryWarning, match=rf"same input from different samples \({len(hidden) + 1} in all"):
        result = run(text_loader(rows, tokens), encoder())
    assert flagged(result, "is_duplicate") == [("data", 0), ("data", 1)]


def test_a_crop_makes_no_copies():
    for number, margin in enumerate(np.random.default_rng(0).integers(255, size=(30, 16, 16, 3), dtype=np.uint8)):
        picture = Image.new("RGB", (64, 16), "white")
        picture.paste(Image.fromarray(margin))
        (folder := Path("shots", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        picture.save(folder / f"{number:02}.png")
    picture.save("shots/b/copy.bmp")
    data = ImageFolder("shots", transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor()]))
    with pytest.warns(GeometryWarning, match="same input from different samples"):
        samples = run(data, convnet()).samples
    twins = {Path(a).name: Path(b).name for a, b in zip(samples["file"], samples["duplicate_file"], strict=True) if b}
    assert twins == {"29.png": "copy.bmp", "copy.bmp": "29.png"}
