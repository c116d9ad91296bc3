"""Which input each layer is compared with."""

from functools import cached_property

from lightning_geom.probing.layers.hooks import Place
from lightning_geom.probing.layers.survey import Survey


class References:
    """A layer's input is the earliest place at which data that reach it entered the network."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._entries = survey, survey.trace.entries

    def _numbers(self, place: Place) -> frozenset[int]:
        return self._survey.value(place).lineage.inputs

    @cached_property
    def _readable(self) -> dict[int, Place]:
        """For each entry, the first tensor with rows that holds it."""
        found: dict[int, Place] = {}
        for place in self._survey.places:
            if self._survey.rows(place).layout:
                found |= {number: place for number in self._numbers(place) if number not in found}
        return dict(sorted(found.items()))

    @cached_property
    def _from_batch(self) -> list[int]:
        """Entries that are traced to the batch. If the trail is lost before the first, that one counts too."""
        survey = self._survey
        data = [n for n in self._readable if survey.is_data(self._entries[n])]
        return [n for n in data if n == data[0] or survey.value(self._entries[n]).lineage.fields]

    def is_joined_later(self, place: Place, others: list[Place]) -> bool:
        return any(self._numbers(place) < self._numbers(other) for other in others)

    def of(self, place: Place) -> Place | None:
        """None if the trail is lost, as in NumPy, and the network has several inputs."""
        survey, reached = self._survey, self._numbers(place)
        numbers = [number for number in self._from_batch if number in reached]
        if not numbers and not survey.is_data(place):
            numbers = [number for number in self._readable if number in reached]
        if not numbers:
            responsive = [n for n in self._from_batch if survey.response(self._entries[n]).changes]
            numbers = responsive or self._from_batch or list(self._readable)[:1]
            if len({self._readable[number] for number in numbers}) != 1:
                return None
        entries = [self._entries[number] for number in numbers]
        whole = [n for n in numbers if not self.is_joined_later(self._entries[n], entries)]
        # Positions and token types may be embedded first, but are the same for samples of one length.
        return self._readable[min(whole, key=lambda n: not survey.response(self._entries[n]).changes)]
