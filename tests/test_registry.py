"""Quantities from users come through the same door as the package's own."""

import pickle

import pytest
import torch
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torchmetrics import Metric

from lightning_geom import Tracker, functional, measure, metrics, register_quantity
from lightning_geom.metrics._registry import REGISTRY
from lightning_geom.reporting import figures
from tests import models as m
from tests import reference
from tests.curves import csv_curves
from tests.models import monitor
from tests.test_metrics import EXTREMES, NAMES, floats, sample


@pytest.fixture(autouse=True)
def _own_registry():
    before = dict(REGISTRY)
    yield
    REGISTRY.clear()
    REGISTRY.update(before)


def test_a_registered_quantity_is_measured_logged_and_drawn():
    @register_quantity("stretch", "spread", needs=["reference"], axis_labels={"stretch": "most"}, logged=["stretch"])
    def both(layer):
        return {"stretch": layer.distances.max() / layer.reference.distances.max(), "spread": float(layer.gram.trace())}

    callback, logger, model = monitor(metrics=["default", "stretch"]), CSVLogger("."), m.Plain()
    m.make_trainer(callback, logger=logger).fit(model, m.loader())
    x = m.vectors()[0]
    hidden, found = model.eval().net[:6](x).detach().double(), callback.history[-1].scalars
    assert found["net.relu2"]["stretch"] == pytest.approx(float(torch.pdist(hidden).max() / torch.pdist(x).max()))
    assert found["net.relu2"]["spread"] == pytest.approx(float(hidden.var(0).sum() * 47), rel=1e-5)
    assert "stretch" not in found["input"]
    assert {"geom_stretch/net.relu2", "geom_spread/net.relu2"} & set(csv_curves(logger)) == {"geom_stretch/net.relu2"}
    assert "most" in [axes.get_ylabel() for axes in figures(callback)["depth_profiles"].axes]


@pytest.mark.parametrize(
    ("need", "function"),
    [("reference", lambda layer: layer.reference.distances.max()), ("labels", lambda layer: layer.labels[0])],
)
def test_a_quantity_that_reads_what_is_missing_is_pointed_to_needs(need, function):
    register_quantity("careless")(function)
    register_quantity("careful", needs=[need])(function)
    with pytest.raises(ValueError, match=f"has no .*{need}.*`needs`"):
        measure(m.mlp(), m.vectors()[0], metrics=["careless"])
    assert "careful" not in measure(m.mlp(), m.vectors()[0], metrics=["careful", "rms"]).scalars["input"]


def test_quantities_share_one_gram_matrix_and_get_what_they_need():
    for name in ("first", "second"):
        register_quantity(name)(lambda layer: layer.rows.shape[1] * layer.gram[0, 0].sign())
    register_quantity("whole", needs=["exact"])(lambda layer: layer.rows.shape[1])
    register_quantity("classes", needs=["labels"])(lambda layer: len(layer.labels.unique()))
    options = {"layers": "relu2", "metrics": ["first", "second", "whole", "classes"], "max_features": 9}
    assert measure(m.mlp(), m.vectors(), **options).scalars["relu2"] == {
        "first": 9,
        "second": 9,
        "whole": 36,
        "classes": 3,
    }
    products = []
    for names in (["first"], ["first", "second"]):
        with torch.profiler.profile() as profile:
            measure(m.mlp(), m.vectors(), **options | {"metrics": names})
        products.append(sum(event.name in ("aten::mm", "aten::addmm", "aten::addmm_") for event in profile.events()))
    assert products[0] == products[1] > 0
    assert "classes" not in measure(m.mlp(), m.vectors()[0], **options).scalars["relu2"]


@pytest.mark.parametrize("part", ["rows", "gram", "distances", "angles", "labels", "start_gram"])
def test_a_quantity_that_writes_to_its_view_changes_no_other(part):
    @register_quantity("writes", needs=["start", "reference"])
    def writes(layer):
        for view in (layer, layer.reference):
            if (tensor := getattr(view, part)) is not None:
                tensor.zero_()
        return getattr(layer, part).sum()

    net, (x, y) = m.mlp().double(), m.vectors()
    plain, written = (Tracker(net, (x.double(), y), metrics=[*own, "default"]) for own in ([], ["writes"]))
    for _ in range(2):
        found = written.measure()
        assert found.scalars["relu2"]["writes"] == 0
        reference.assert_same_scalars(found, plain.measure(), but=["writes"])


def test_a_metric_object_that_writes_to_its_arguments_changes_no_other():
    class Writes(Metric):
        def update(self, features, reference, labels):
            self.left = sum(float(tensor.zero_().sum()) for tensor in (features, reference, labels))

        def compute(self):
            return self.left

    net, data = m.mlp(), m.vectors()
    plain, written = (Tracker(net, data, metrics=["default", *own, metrics.RankMe()]) for own in ([], [Writes()]))
    for _ in range(2):
        found = written.measure()
        assert found.scalars["relu2"]["writes"] == 0
        reference.assert_same_scalars(found, plain.measure(), but=["writes"])


def test_bad_registrations():
    with pytest.raises(ValueError, match="'scale' is taken"):
        register_quantity("scale")(len)
    with pytest.raises(ValueError, match="The nearest are: labels"):
        register_quantity("mine", needs=["label"])
    with pytest.raises(ValueError, match="Name the quantities"):
        register_quantity(len)
    register_quantity("vector")(lambda layer: layer.rows[0])
    with pytest.raises(ValueError, match=r"must return scalars.*\(8,\)"):
        measure(m.mlp(), m.vectors(), metrics="vector")


@pytest.mark.parametrize("overrides", [False, True])
@pytest.mark.parametrize("name", metrics.__all__)
def test_a_subclass_measures_what_its_parent_does(name, overrides):
    parent = getattr(metrics, name)
    child = type("Child", (parent,), {"compute": lambda self: parent.compute(self)} if overrides else {})
    found = []
    for kind in (parent, child):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(8, 300), nn.ReLU())
        tracker = Tracker(net, m.vectors(), metrics=[kind()], max_features=63)
        tracker.measure()
        net[0].weight.data[:, :4] = 0
        found.append(tracker.measure())
    reference.assert_same_scalars(*found)


def test_the_functional_twins_match_the_reference():
    x, inputs, labels = sample()
    found = {
        **functional.euclidean_distortion(x, inputs, labels),
        **functional.angle_distortion(x, inputs, labels),
        **functional.boundary_distances(x, labels, inputs),
    }
    expected = reference.quantities(x, inputs, labels)
    assert set(found) == {*NAMES["EuclideanDistortion"], *NAMES["AngleDistortion"], *NAMES["BoundaryDistances"]}
    assert floats(found) == pytest.approx({n: expected[n] for n in found}, rel=1e-5, abs=1e-5)
    assert "scale" in functional.euclidean_distortion(x, inputs)
    assert set(functional.boundary_distances(x, labels)) == {"boundary_margin", *EXTREMES}
    with pytest.raises(ValueError, match="one row per sample"):
        functional.angle_distortion(x, inputs[:5])


class Logs(m.Plain):
    def __init__(self):
        super().__init__()
        self.rank = metrics.ParticipationRatio()["participation_ratio"]
        self.accuracy, self.angles = metrics.KNNAccuracy()["knn_accuracy"], metrics.AngleDistortion()

    def validation_step(self, batch, batch_idx):
        x, y = batch[0] ** (1 + self.current_epoch), batch[1]
        self.rank(x)
        self.log("rank", self.rank, on_step=True, on_epoch=True)
        self.accuracy.update(x, labels=y)
        self.log_dict({"accuracy": self.accuracy})
        self.angles.update(x.relu(), reference=x)

    def on_validation_epoch_end(self):
        self.log_dict(self.angles.compute())
        self.angles.reset()


def test_metrics_can_be_logged():
    trainer, model = m.make_trainer(monitor()), pickle.loads(pickle.dumps(Logs()))
    trainer.fit(model, m.loader(), m.loader())
    x, y = m.vectors()[0] ** 2, m.vectors()[1]
    expected = reference.quantities(x, x, y)
    logged = floats(trainer.callback_metrics)
    assert logged["rank_epoch"] == pytest.approx(expected["participation_ratio"], rel=1e-5)
    assert (logged["accuracy"], logged["angle_ratio"]) == pytest.approx((expected["knn_accuracy"], 1))
    with pytest.raises(KeyError, match="The nearest are: angle_ratio"):
        metrics.AngleDistortion()["angle_ration"]
