"""What each quantity and each check is, in plain words. `docs/quantities.md` has the formulas."""

import inspect
from collections.abc import Iterator
from typing import Literal, NamedTuple

from lightning_geom.findings.finding import RULES
from lightning_geom.metrics._registry import REGISTRY

Direction = Literal["higher", "lower", ""]


class Explanation(NamedTuple):
    """`better` is "" where neither direction is."""

    title: str
    text: str
    better: Direction = ""


_GOOD_WHEN_HIGHER = {
    "accuracy": ("The model's accuracy", "How often the model's own prediction is right on the probe."),
    "r2": ("The model's R²", "The fraction of the targets' variance that the model's own predictions explain."),
    "training_accuracy": (
        "Accuracy in training",
        "How often the model predicted its real targets, in the training steps since the measurement before.",
    ),
    "linear_accuracy": (
        "Accuracy of a linear fit",
        "How often a linear fit to the layer is right on a held-out sample. The model should match it.",
    ),
    "linear_r2": ("R² of a linear fit", "How well a linear fit to the layer predicts the targets of held-out samples."),
    "knn_accuracy": ("Neighbours' accuracy", "How often a sample's nearest neighbour has its class."),
    "knn_r2": ("Neighbours' R²", "How well a sample's five nearest neighbours predict its target."),
    "retrieval_accuracy": ("Partners found", "How often a row's nearest row in the other layer is its partner."),
}
_GOOD_WHEN_LOWER = {
    "training_loss": ("Loss in training", "The mean loss of the training steps since the measurement before."),
    "dead_units": (
        "Dead units",
        "The fraction of units that give the same value for every sample. A tenth is common, and 80% is a fault.",
    ),
}
_NEITHER = {
    "boundary_margin_lift": (
        "Class margin, against chance",
        "The class margin divided by the margin with permuted labels. 1 means that the classes play no part. It rises "
        "as they separate, but a higher value does not always mean a more accurate model.",
    ),
    "boundary_margin": (
        "Class margin",
        "The distance to the closest sample of another class, divided by that to the farthest of the same class. "
        "It reaches 1 only for classes that lie far apart. Only its rise above the pale line, which has permuted "
        "labels, is due to the classes.",
    ),
    "closest_inter_lift": (
        "Other classes, against chance",
        "The distance to the closest sample of another class, divided by the same with permuted labels. It rises "
        "above 1 as classes separate.",
    ),
    "farthest_intra_lift": (
        "Own class, against chance",
        "The distance to the farthest sample of the same class, divided by the same with permuted labels. It falls "
        "below 1 as classes draw together.",
    ),
    "participation_ratio": (
        "Dimensions in use",
        "The effective number of directions in which the samples differ. Near 1 is a collapse, unless the head needs "
        "only one.",
    ),
    "rankme": ("Effective rank", "How many directions the rows fill, with more weight on the small ones."),
    "covering_number": ("Covering number", "How many balls of a fixed fraction of the radius cover the samples."),
    "mean_cosine": ("Narrowness", "Near 1, all samples point one way. Healthy ReLU layers often have 0.6 to 0.9."),
    "angle_distortion": ("Change of angles", "How far the angle between two samples moves, on average, in radians."),
    "angle_order": ("Order of angles", "At 1, the pairs with wide angles in the reference still have the wide ones."),
    "euclidean_distortion": ("Distortion", "How unevenly distances change. It rises in good and bad runs alike."),
    "mean_width": ("Mean width", "How wide the samples lie along a random direction. It grows with the layer's gain."),
    "mean_width_stderr": ("Error of the mean width", "What the choice of random directions adds to the mean width."),
    "mean_width_normalized": (
        "Mean width, for its size",
        "How many standard deviations the samples span when they are projected on a random direction. Tight clusters "
        "lower it, and outliers raise it. The number of dimensions matters little.",
    ),
    "cka_to_start": (
        "Likeness to the start",
        "Similarity to the first measurement, where 1 is unchanged. It shows change, and not progress.",
    ),
    "outlier_ratio": (
        "Largest activation",
        "The largest activation divided by the mean one. Values in the hundreds make quantisation hard.",
    ),
    "scale": ("Gain", "How much distances grow. Several orders of magnitude mean exploding or vanishing activations."),
    "rms": ("Size of activations", "The root mean square of the layer's activations."),
    "pair_cosine": ("Likeness of partners", "The mean cosine of a row and its partner. It is also 1 in a collapse."),
    "modality_gap": ("Gap between the towers", "How far apart the centres of the two layers' rows lie, from 0 to 2."),
    "hamming_distortion": (
        "Error of the signs",
        "How badly the units that change sign between two samples give their angle.",
    ),
    "cell_count": ("Sign patterns", "How many different patterns of active units the samples have."),
    "cell_diameter": ("Widest cell", "The widest angle between two samples that have the same active units."),
}
_MEASURES = {"euclidean": "distance", "angle": "angle"}
_PAIRS = {"": "two samples", "_intra": "two samples of one class", "_inter": "two samples of different classes"}
_BOUNDARIES = {
    "closest_inter": "closest sample of another class",
    "farthest_intra": "farthest sample of the same class",
}
_COMPARISONS = {"ratio": ("divided by", "1"), "difference": ("minus", "0")}


def _families() -> Iterator[tuple[str, Explanation]]:
    """Yield the distances and angles, whose names and meanings are made of the same few parts."""
    for space, measure in _MEASURES.items():
        for side, partner in _BOUNDARIES.items():
            title = f"{measure.capitalize()} to the {partner}"
            yield f"{side}_{space}", Explanation(title, f"The mean {measure} from a sample to the {partner}.")
        gain = " with the layer's gain divided out" if space == "euclidean" else ""
        for kind, (operation, same) in _COMPARISONS.items():
            title = f"{measure.capitalize()} {kind}"
            compared = f"{gain}, {operation} that in the reference, by default the input. {same} means no change."
            for suffix, pair in _PAIRS.items():
                yield f"{space}_{kind}{suffix}", Explanation(title, f"The typical {measure} between {pair}{compared}")
            for side, partner in _BOUNDARIES.items():
                text = f"The typical {measure} to the {partner}{compared}"
                yield f"{side}_{space}_{kind}", Explanation(f"{title} to the {partner}", text)


_BUILT_IN = {
    **dict(_families()),
    **{name: Explanation(*words) for name, words in _NEITHER.items()},
    **{name: Explanation(*words, "lower") for name, words in _GOOD_WHEN_LOWER.items()},
    **{name: Explanation(*words, "higher") for name, words in _GOOD_WHEN_HIGHER.items()},
}


def explain(quantity: str) -> Explanation:
    """Return a quantity's explanation. For a user's own, that is the first line of its docstring."""
    if quantity in _BUILT_IN:
        return _BUILT_IN[quantity]
    if quantity.endswith("_control") and (controlled := _BUILT_IN.get(quantity.removesuffix("_control"))):
        text = f"What {quantity.removesuffix('_control')} is with the labels permuted, and so without any classes."
        return Explanation(f"{controlled.title}, with permuted labels", text)
    described = inspect.getdoc(REGISTRY[quantity].function) if quantity in REGISTRY else None
    return Explanation(quantity, (described or "A quantity that the run's own code defines.").splitlines()[0])


def looked_for(kind: str) -> str:
    """Return the fault that a check looks for. It is empty for a stored run's check that this version lacks."""
    described = inspect.getdoc(RULES[kind].check) if kind in RULES else None
    return (described or "").partition("\n")[0].removeprefix("Look for ")
