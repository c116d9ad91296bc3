"""Finding the names of classes."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.utils.data import DataLoader, Subset

from lightning_geom.runtime.batches import LABEL_NAMES

ClassNames = Sequence[str] | Mapping[Any, str] | None


def check_class_names(given: Any) -> None:
    if isinstance(given, str) or not (given is None or hasattr(given, "__getitem__")):
        raise TypeError(f"`class_names` must be a list of names by class number, or a mapping, got {given!r}.")


def listed_names(data: Any) -> dict[int, str]:
    """Return the names by class number that a data set lists, as torchvision's and Hugging Face's do."""
    while isinstance(data, DataLoader | Subset):
        data = data.dataset
    if getattr(data, "target_transform", None) is not None:  # Its labels may be other classes than it lists.
        return {}
    features = getattr(data, "features", None)
    columns = [features.get(key) for key in LABEL_NAMES] if isinstance(features, Mapping) else []
    for names in (getattr(data, "classes", None), *(getattr(column, "names", None) for column in columns)):
        if isinstance(names, list | tuple) and names:
            return dict(enumerate(map(str, names)))
    return {}


def _models_names(model: nn.Module, classes: set[Any]) -> Mapping[Any, Any]:
    for module in model.modules():
        names = getattr(getattr(module, "config", None), "id2label", None)
        # A pretrained model may well have other classes than these data, and one without a head has placeholders.
        if isinstance(names, Mapping) and set(names) == classes and names.get(0) != "LABEL_0":
            return names
    return {}


def name_classes(
    classes: Sequence[Any], given: ClassNames, listed: Mapping[int, str], model: nn.Module
) -> dict[Any, str]:
    """Return each class's name: the user's, the data set's or the model's, and else its label as text."""
    if given is not None:
        names = given if isinstance(given, Mapping) else dict(enumerate(given))
    else:
        names = listed if set(classes) <= set(listed) else _models_names(model, set(classes))
    return {label: str(names.get(label, label)) for label in classes}
