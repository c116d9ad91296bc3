import csv
import os

import numpy as np
import pytest
import torch
from torch.utils.data import SubsetRandomSampler

from lightning_geom import BoundaryScan, GeometryWarning
from lightning_geom.reporting import load_run
from tests import models as m
from tests import reference
from tests.models import loader, make_trainer, vectors


def scan(**options):
    return BoundaryScan(**{"report": False, "strict": True} | options)


def table(callback):
    with (callback.dirpath / "boundary_points.csv").open(newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("layer", "depth"), [(None, 6), ("net.relu1", 3), ("input", 0)])
def test_the_table_matches_the_reference(layer, depth):
    (x, y), model, callback = vectors(200), m.Plain(), scan(layer=layer)
    used = np.arange(1, 200, 2)
    make_trainer(callback).fit(model, loader((x, y), sampler=SubsetRandomSampler(used)))
    features, labels = reference.rows(model.eval().net[:depth](x[used])), y[used].numpy()
    scores = reference.boundary_scores(features, labels)
    far, far_row, near, near_row = reference.boundary(reference.distances(features), labels)
    expected = {
        "index": used,
        "label": labels,
        "farthest_intra_index": used[far_row],
        "farthest_intra_distance": far,
        "closest_inter_index": used[near_row],
        "closest_inter_distance": near,
        "closest_inter_label": labels[near_row],
        "score": scores,
    }
    rows = table(callback)
    assert list(rows[0]) == list(expected)
    for name, values in expected.items():
        np.testing.assert_allclose([float(row[name]) for row in rows], values[np.argsort(-scores)], rtol=1e-5)
    assert [hard.sample.index for hard in load_run(callback.dirpath).hardest.samples] == used[np.argsort(-scores)][
        :24
    ].tolist()


def test_given_data_with_text_labels_and_a_lone_sample():
    callback = scan(data=(vectors(9)[0], ["=1+1"] * 4 + ['a,"b"'] * 4 + ["alone"]))
    make_trainer(callback).validate(m.Plain(), loader(), verbose=False)
    rows = table(callback)
    assert {row["label"] for row in rows} == {"'=1+1", 'a,"b"', "alone"}
    assert (rows[-1]["index"], rows[-1]["farthest_intra_index"], rows[-1]["score"]) == ("8", "-1", "nan")


def test_a_name_that_is_not_utf8_is_kept():
    callback = scan(data=(vectors(8)[0], [os.fsdecode(b"caf\xe9"), "b"] * 4), report=True)
    make_trainer(callback).validate(m.Plain(), loader(), verbose=False)
    assert {row["label"] for row in table(callback)} == {"caf\\udce9", "b"}


def test_schedule():
    model, callback, scanned = m.Plain(), scan(every_n_epochs=2), set()
    trainer = make_trainer(callback, max_epochs=5)
    model.net.register_forward_pre_hook(
        m.spy(lambda net, *_: None if net.training else scanned.add(trainer.global_step))
    )
    trainer.fit(model, loader())
    assert scanned == {0, 8, 16, 20}  # At 0, the trials that tell whether a scan can work.


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (m.Plain, lambda: loader(m.Stream()), {}, "Pass one as `data`"),
        (m.Autoencoder, lambda: loader(vectors()[:1]), {}, "no class labels"),
        (m.Plain, loader, {"max_memory_gib": 1e-6}, "narrower `layer`"),
        (m.Plain, loader, {"label_fn": lambda batch: torch.rand(1) / None}, "unsupported operand"),
    ],
)
def test_faults_warn_once_and_leave_the_generator(model, data, options, message):
    states = []
    with pytest.warns(GeometryWarning, match=message) as caught:
        for callbacks in ([], [scan(strict=False, every_n_epochs=1, **options)]):
            torch.manual_seed(0)
            make_trainer(*callbacks).fit(model(), data())
            states.append(torch.get_rng_state())
    assert sum(warning.category is GeometryWarning for warning in caught) == 1 and torch.equal(*states)
