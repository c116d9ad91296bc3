"""Reading chosen samples from a batch, Dataset or DataLoader without advancing anything of the user's."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from os import PathLike
from typing import Any

import torch
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Dataset, IterableDataset
from tqdm.auto import tqdm

from lightning_geom._errors import ProbeError, first_line
from lightning_geom.functional._labels import class_labels
from lightning_geom.probing.samples.samplers import index_key, sampled_indices
from lightning_geom.runtime.batches import Batch, count_collated, count_samples, host_copy, primary, tensors
from lightning_geom.runtime.state.journal import Journal
from lightning_geom.runtime.state.randomness import kept_randomness, reseed
from lightning_geom.runtime.state.saved import SavedState

DEFAULT_BATCH_SIZE = 64
_MAX_BATCH_SIZE = 256
_CPU = torch.device("cpu")
# Indices and labels are listed only up to this number, so that a draw costs no more on a larger set.
_MOST_LISTED = 1 << 21
_PROGRESS_AFTER_SECONDS = 5


def split_evenly(indices: Sequence[Any], size: int) -> list[list[Any]]:
    """Split into about equal parts of at most `size`. A lone last sample would break models that call `squeeze()`."""
    parts = math.ceil(len(indices) / size)
    return [list(indices[len(indices) * k // parts : len(indices) * (k + 1) // parts]) for k in range(parts)]


class BatchSource:
    """Samples given as one batch, such as `(x, y)`."""

    gives_batches = False

    def __init__(self, batch: Any, batch_size: int) -> None:
        self.batch = batch
        self.length = count_samples(batch)
        self.batch_size = self.loader_batch_size = batch_size
        self.indices: Sequence[Any] = range(self.length)

    def read(self, groups: list[list[Any]]) -> Generator[Batch, None, None]:
        return (Batch(self.batch, len(rows), rows, len(self.indices)) for rows in groups)

    def known_labels(self) -> list[Any] | None:
        return None

    def file_name(self, index: Any) -> str | None:
        return None


class _Fetch(Dataset[Batch]):
    """Item k is the collated batch of group k. Each sample has its own seed, so batching changes nothing."""

    def __init__(self, source: "LoaderSource", groups: list[list[Any]]) -> None:
        self.dataset = source.loader.dataset
        self.collate = source.loader.collate_fn
        self.groups = groups
        self.seed = source.seed
        self.gives_batches = source.gives_batches
        self.takes_lists = source.takes_lists
        self.stand_ins = source.stand_ins

    def __len__(self) -> int:
        return len(self.groups)

    def _reseed(self, index: Any) -> None:
        key = [index_key(each) for each in index] if isinstance(index, list) else index_key(index)
        reseed(_CPU, "sample", self.seed, key)

    def _item(self, index: Any) -> Any:
        self._reseed(index)
        return self.dataset[index]

    def _items(self, group: list[Any]) -> Any:
        if self.takes_lists:
            return self._item(group)
        if not hasattr(self.dataset, "__getitems__"):
            return [self._item(index) for index in group]
        items = []
        for index in group:
            self._reseed(index)
            found = self.dataset.__getitems__([index])
            if not isinstance(found, list):  # It collates by itself.
                return self.dataset.__getitems__(group)
            items += found
        return items

    def _failure(self, indices: list[Any]) -> str | None:
        try:
            self.collate(self._items(indices))
        except Exception as error:
            return first_line(error)
        return None

    def mismatch(self, pair: Sequence[Any]) -> str | None:
        """Return why two samples do not fit into one batch, though each makes a batch alone."""
        text = self._failure(list(pair))
        return text if text and not any(self._failure([index]) for index in pair) else None

    def _with_stand_ins(self, group: list[Any]) -> Batch:
        """Return the batch with a sound sample in the place of each that cannot be read, or joined to the others."""
        sound = next((pair[0] for pair in pairwise(self.stand_ins) if self._failure(list(pair)) is None), group[0])
        failures = {row: text for row, index in enumerate(group) if (text := self._failure([sound, index]))}
        batch = self.collate(self._items([sound if row in failures else index for row, index in enumerate(group)]))
        return Batch(batch, count_collated(batch, len(group)), unreadable=failures)

    def __getitem__(self, number: int) -> Batch:
        group = self.groups[number]
        if self.gives_batches:
            batch = self.collate(self._item(group[0]))
            return Batch(batch, count_samples(batch))
        try:
            batch = self.collate(self._items(group))
        except Exception:
            if not self.stand_ins:
                raise
            return self._with_stand_ins(group)
        return Batch(batch, count_collated(batch, len(group)))


def _unchanged(batch: Any) -> Any:
    return batch


def _start_worker(users_init: Callable[[int], None] | None, worker: int) -> None:
    """Set up a private worker. It is no method, since a spawned worker would then be sent the user's whole loader."""
    info: Any = torch_data.get_worker_info()
    # The user's code expects to find its own data set here.
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if users_init is not None:
        users_init(worker)


class LoaderSource:
    """The samples that a map-style DataLoader would give, read by index through a private loader.

    Attributes:
        takes_lists: Whether the data set is indexed with a whole batch's indices at once.
        gives_batches: Whether each of its items is a batch already.
        stand_ins: If there are any, a sample that cannot be read is replaced by one of these, and is no error.
        shows_progress: Whether a long read gets a progress bar.
    """

    def __init__(self, loader: DataLoader[Any], seed: int, most: int | None = _MOST_LISTED) -> None:
        self.loader = loader
        self.seed = seed
        self.stand_ins: list[Any] = []
        self.shows_progress = True
        sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        with kept_randomness(_CPU, loader):
            reseed(_CPU, "sampler", seed)
            self.indices, largest_batch = sampled_indices(sampler, loader.dataset, most)
        self.length = len(loader.dataset) if isinstance(loader.dataset, Sized) else None
        size = loader.batch_size or getattr(sampler, "batch_size", None) or largest_batch
        self.takes_lists = loader.batch_sampler is None and bool(size)
        self.gives_batches = not size
        self.loader_batch_size = size or 1
        self.batch_size = min(self.loader_batch_size, _MAX_BATCH_SIZE)

    @contextmanager
    def left_as_it_is(self) -> Iterator[Journal]:
        """Undo, on leaving, what reading does to the data set and to the random generators.

        A file that it opens lazily must not stay open, or all workers that are forked later would share it.
        """
        state = SavedState([self.loader.dataset, self.loader.collate_fn], is_data=True)
        with kept_randomness(_CPU, self.loader), state.restored() as journal:
            yield journal

    def read(self, groups: list[list[Any]]) -> Generator[Batch, None, None]:
        """Yield the batch of each group of indices, and leave the data set as it was."""
        workers = self.loader.num_workers
        shown = {
            "desc": "lightning_geom: reading samples",
            "delay": _PROGRESS_AFTER_SECONDS,
            "leave": False,
            "disable": not self.shows_progress,
        }
        with self.left_as_it_is() as journal, tqdm(total=len(groups), **shown) as bar:
            private = DataLoader(
                _Fetch(self, groups),
                batch_size=None,
                collate_fn=_unchanged,
                num_workers=min(workers, len(groups)),
                worker_init_fn=partial(_start_worker, self.loader.worker_init_fn),
                multiprocessing_context=self.loader.multiprocessing_context if groups else None,
                generator=torch.Generator(),
            )
            with _CPU:  # A loader draws its seed on the default device.
                batches = iter(private)
            for _ in groups:
                with journal:
                    batch = next(batches).compact()
                journal.undo()
                bar.update()
                yield batch

    def check_batching(self) -> None:
        """Raise if most stand-ins do not fit together. They would else replace most of the data."""
        pairs = list(pairwise(self.stand_ins))
        with self.left_as_it_is():
            mismatches = [text for pair in pairs if (text := _Fetch(self, []).mismatch(pair))]
        # One odd sample spoils two pairs.
        if len(mismatches) > max(2, len(pairs) / 2):
            raise ProbeError(
                f"Most samples do not fit into one batch ({mismatches[0]}). Give them one shape, as with a resize or "
                'a tokenizer\'s `padding="max_length"`, or pass a DataLoader whose `collate_fn` pads them.'
            )

    def known_labels(self) -> list[Any] | None:
        """Return the labels of the whole data set, if it lists them as torchvision's do."""
        return _listed_labels(self.loader.dataset)

    def file_name(self, index: Any) -> str | None:
        """Return a sample's file, if the data set lists its files as torchvision's `ImageFolder` does."""
        dataset = self.loader.dataset
        while isinstance(dataset, torch_data.Subset):
            index = dataset.indices[index]
            dataset = dataset.dataset
        samples = getattr(dataset, "samples", None)
        if not isinstance(samples, list) or not isinstance(index, int) or index >= len(samples):
            return None
        entry = samples[index]
        return str(entry[0]) if isinstance(entry, tuple) and isinstance(entry[0], str | PathLike) else None


def _listed_labels(dataset: Any) -> list[Any] | None:
    if not isinstance(dataset, Sized) or len(dataset) > _MOST_LISTED:
        return None
    if isinstance(dataset, torch_data.Subset):
        labels = _listed_labels(dataset.dataset)
        return None if labels is None else [labels[index] for index in dataset.indices]
    labels = class_labels(getattr(dataset, "targets", None))
    return labels if labels and len(labels) == len(dataset) else None


@dataclass
class Combined:
    """Loaders whose batches reach the step together. `join` builds that batch from one of each."""

    loaders: list[DataLoader[Any]]
    join: Callable[[list[Any]], Any]


class CombinedSource(LoaderSource):
    """The first loader's samples, each batch of them beside as many samples of the other loaders."""

    def __init__(self, combined: Combined, seed: int) -> None:
        super().__init__(combined.loaders[0], seed)
        self._others = [LoaderSource(loader, seed) for loader in combined.loaders[1:]]
        self._join = combined.join

    def read(self, groups: list[list[Any]]) -> Generator[Batch, None, None]:
        companions = []
        for other in self._others:
            cycled = [[other.indices[k % len(other.indices)] for k in range(len(group))] for group in groups]
            companions.append(list(other.read(cycled)))
        for first, *rest in zip(list(super().read(groups)), *companions, strict=True):
            yield Batch(self._join([batch.data for batch in (first, *rest)]), first.count)


Source = BatchSource | LoaderSource


def is_iterable_only(data: Any) -> bool:
    """Return whether `data` can only be read front to back."""
    if isinstance(data, DataLoader):
        return isinstance(data.dataset, IterableDataset)
    return isinstance(data, IterableDataset | Iterator)


def _is_batch(data: Any) -> bool:
    holds_items = hasattr(data, "__getitem__") and not callable(data)
    return isinstance(data, Tensor | Mapping | list | tuple) or (not holds_items and not isinstance(data, Dataset))


def check_data(data: Any, name: str) -> None:
    """Refuse what cannot be a probe, without reading any of it."""
    if isinstance(data, DataLoader | Dataset | Combined) or is_iterable_only(data):
        return
    if isinstance(data, list) and len(data) > 1 and primary(data) is not data:
        raise ProbeError("A list may hold samples or batches. Wrap samples in a DataLoader, and batches in `iter()`.")
    is_column = isinstance(data, list | tuple) and len(data) > 0
    is_empty_batch = _is_batch(data) and not tensors(data) and not is_column
    if is_empty_batch or isinstance(data, str | bytes):
        found = repr(data) if isinstance(data, str) else type(data).__name__
        raise TypeError(f"{name} must be a batch of tensors such as `(x, y)`, a Dataset or a DataLoader, got {found}.")
    if _is_batch(data):
        count_samples(data)


def largest_free_batch(data: Any, batch_size: int | None, probe_size: int) -> int | None:
    """Return the largest batch size that we may choose, or None if the data come in batches of their own."""
    if isinstance(data, DataLoader | Combined) or is_iterable_only(data):
        return None
    # Larger batches would not repay reading a data set again.
    return min(batch_size or probe_size, probe_size if _is_batch(data) else DEFAULT_BATCH_SIZE)


def open_source(data: Any, seed: int, batch_size: int | None, most: int | None = _MOST_LISTED) -> Source:
    """Return the source for data with an index. `batch_size` is the most for data that come with no loader."""
    size = min(batch_size or DEFAULT_BATCH_SIZE, DEFAULT_BATCH_SIZE)
    if isinstance(data, Combined):
        return CombinedSource(data, seed)
    if isinstance(data, DataLoader):
        return LoaderSource(data, seed, most)
    if _is_batch(data):
        return BatchSource(data, size)
    if hasattr(data, "with_format") and data.format["type"] is None:
        data = data.with_format("torch")  # Hugging Face's lists would be collated along the wrong axis.
    return LoaderSource(DataLoader(data, size), seed)


def read_iterable(data: Any, seed: int, batch_size: int | None) -> Generator[Batch, None, None]:
    """Yield batches from iterable data that the user handed to us, and not to a Trainer."""
    with kept_randomness(_CPU, data):
        reseed(_CPU, "stream", seed)
        if isinstance(data, DataLoader):
            settings = ("collate_fn", "num_workers", "worker_init_fn", "multiprocessing_context")
            data = DataLoader(data.dataset, data.batch_size, **{name: getattr(data, name) for name in settings})
        elif isinstance(data, IterableDataset):
            data = DataLoader(data, min(batch_size or DEFAULT_BATCH_SIZE, DEFAULT_BATCH_SIZE))
        with _CPU:
            batches = iter(data)
        for batch in batches:
            yield Batch(host_copy(batch), count_samples(batch))
