"""Where a service's next replica goes. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

REFUSED_SECONDS = 600  # for which a place that had no TPU gives way to any other
PREEMPTED_SECONDS = 1800  # for which a zone that has preempted gives way to the other zones
RETRY_SECONDS = 30  # before a place is asked again, when every one has refused


class Place(NamedTuple):
    zone: str
    capacity: str

    def __str__(self) -> str:
        return f"{self.capacity} in {self.zone}"


@dataclass(frozen=True)
class Offer:
    """A revision, and where its replicas may run."""

    revision: int
    zones: Sequence[str]
    capacities: Sequence[str]  # the preferred one first

    def places(self, never_spot: bool = False) -> list[Place]:
        kinds = self.capacities
        if never_spot:
            kinds = [kind for kind in kinds if kind != "spot"] or ["on-demand"]
        return [Place(zone, kind) for kind in kinds for zone in self.zones]


@dataclass(frozen=True)
class Setbacks:
    """When each place last refused a TPU, and each zone last took one back."""

    refused: Mapping[Place, float] = field(default_factory=dict)
    preempted: Mapping[str, float] = field(default_factory=dict)

    def has_refused(self, place: Place, now: float) -> bool:
        return place in self.refused and now - self.refused[place] < REFUSED_SECONDS

    def has_preempted(self, place: Place, now: float) -> bool:
        is_recent = place.zone in self.preempted and now - self.preempted[place.zone] < PREEMPTED_SECONDS
        return is_recent and place.capacity == "spot"


def best(places: Sequence[Place], taken: Counter[str], setbacks: Setbacks, now: float) -> Place | None:
    """Return the place for one more replica, or None if all have only just refused.

    The recipe's order of capacity comes first, then a zone that has not preempted, then the emptiest.
    """
    kinds = [place.capacity for place in places]
    if open_places := [place for place in places if not setbacks.has_refused(place, now)]:
        return min(
            open_places,
            key=lambda place: (
                kinds.index(place.capacity),
                setbacks.has_preempted(place, now),
                taken[place.zone],
            ),
        )
    longest_ago = min(places, key=setbacks.refused.__getitem__)
    return longest_ago if now - setbacks.refused[longest_ago] >= RETRY_SECONDS else None


def is_bettered(place: Place, places: Sequence[Place], setbacks: Setbacks, now: float) -> bool:
    """Whether a kind of capacity that the recipe prefers to this place's is worth another try."""
    preferred = places[: [other.capacity for other in places].index(place.capacity)]
    return any(not (setbacks.has_refused(one, now) or setbacks.has_preempted(one, now)) for one in preferred)
