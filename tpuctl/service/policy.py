"""What a service does next, from what is wanted and what is seen. Pure."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from tpuctl.clock import span
from tpuctl.service import placing
from tpuctl.service.placing import Offer, Place, Setbacks
from tpuctl.state.service_report import ReplicaState

LONGEST_DRAIN = 3600
_LEAST_USEFUL_FIRST = ("unhealthy", "queued", "provisioning", "starting")


@dataclass(frozen=True)
class Replica:
    id: str
    revision: int
    place: Place
    state: ReplicaState
    requests: int | None = 0  # under way. None if that is not known
    trouble: str | None = None  # why it will not serve again
    may_bill: bool = True  # False once Google has said that its TPU has ended
    draining_since: float | None = None
    rotate_at: float | None = None  # in time before Google ends it
    was_found: bool = False  # by its labels. It may be serving, whatever its state says


@dataclass(frozen=True)
class Goal:
    target: int
    most: int
    surge: int
    on_demand: int
    wanted: Offer
    fallback: Offer | None = None  # what serves, while `wanted` has yet to answer
    may_buy: bool = True
    one_at_a_time: bool = False  # after a failure
    why: str = ""  # of the target


@dataclass(frozen=True)
class Start:
    revision: int
    place: Place
    reason: str


@dataclass(frozen=True)
class Drain:
    replica: str
    reason: str


@dataclass(frozen=True)
class Delete:
    replica: str
    reason: str


Action = Start | Drain | Delete


class _Due(NamedTuple):
    """Why a replica is to be replaced."""

    reason: str
    can_wait: bool = False  # until there is a better place for its successor


def decide(goal: Goal, replicas: Sequence[Replica], setbacks: Setbacks, now: float) -> list[Action]:
    """Return the next actions. A replica that serves goes only when `target` others do."""
    finished = _finished(replicas, now)
    live = [one for one in replicas if one.state not in ("draining", "deleting") and not one.trouble]
    due = _due(goal, live, setbacks, now)
    surplus = _surplus(goal, live, due)
    staying = [one for one in live if one.id not in [action.replica for action in surplus]]
    billing = sum(one.may_bill for one in replicas)
    return [
        *finished,
        *surplus,
        *_starts(goal, staying, due, goal.most + goal.surge - billing, setbacks, now),
    ]


def misplaced(goal: Goal, replicas: Sequence[Replica]) -> set[str]:
    """Return the ready replicas that the recipe does not allow: by revision, place or the floor."""
    ready = [replace(one, rotate_at=None) for one in replicas if one.state == "ready"]
    allows_cover = Setbacks(dict.fromkeys(goal.wanted.places(), 0))
    return {replica for replica, due in _due(goal, ready, allows_cover, 0).items() if not due.can_wait}


def _finished(replicas: Sequence[Replica], now: float) -> list[Delete]:
    found = []
    for one in (one for one in replicas if one.state != "deleting"):
        if one.trouble:
            found.append(Delete(one.id, one.trouble))
        elif one.draining_since is not None and one.requests == 0:
            found.append(Delete(one.id, "It has no request left."))
        elif one.draining_since is not None and now - one.draining_since > LONGEST_DRAIN:
            found.append(Delete(one.id, f"Its last requests have not ended within {span(LONGEST_DRAIN)}."))
    return found


def _due(goal: Goal, live: Sequence[Replica], setbacks: Setbacks, now: float) -> dict[str, _Due]:
    """Return the replicas that are to be replaced, by id."""
    wanted = goal.wanted
    floor = min(goal.on_demand, goal.target)
    room = {"floor": floor, "spot": goal.target - floor}
    due = {}
    for one in sorted(live, key=lambda one: one.state != "ready"):
        is_spot = one.place.capacity == "spot"
        if one.revision != wanted.revision:
            due[one.id] = _Due(f"It is of revision {one.revision}, and {wanted.revision} is wanted.")
        elif one.rotate_at is not None and now >= one.rotate_at:
            due[one.id] = _Due("Google is about to end it, at the run duration that it has fixed.")
        elif room["floor"] and one.place in wanted.places(never_spot=True):
            room["floor"] -= 1
        elif one.place not in wanted.places():
            due[one.id] = _Due(f"The recipe no longer asks for {one.place}.")
        elif is_spot and floor and not room["spot"]:
            due[one.id] = _Due(f"{floor} must not be spot (service.on_demand).")
        elif one.place.capacity != wanted.capacities[0]:
            can_wait = not placing.is_bettered(one.place, wanted.places(), setbacks, now)
            due[one.id] = _Due(f"It was {one.place.capacity} for want of {wanted.capacities[0]}.", can_wait)
        elif is_spot:
            room["spot"] -= 1
    return due


def _allowed(goal: Goal, live: Sequence[Replica], due: dict[str, _Due]) -> int:
    """Return how many replicas may be there: the target, and a successor for some that are due."""
    return goal.target + min(goal.surge, sum(_has_served(one) and one.id in due for one in live))


def _has_served(replica: Replica) -> bool:
    return replica.state in ("ready", "unhealthy") or replica.was_found


def _surplus(goal: Goal, live: Sequence[Replica], due: dict[str, _Due]) -> list[Drain | Delete]:
    actions: list[Drain | Delete] = []
    ready = [one for one in live if one.state == "ready"]
    while len(ready) > goal.target:
        crowd = Counter(one.place.zone for one in ready)
        going = max(ready, key=lambda one: (*_urgency(one, due), crowd[one.place.zone], -(one.requests or 0)))
        ready.remove(going)
        actions.append(Drain(going.id, due[going.id].reason if going.id in due and goal.target else goal.why))
    revisions = {
        goal.wanted.revision,
        *([goal.fallback.revision] if _can_fall_back(goal, live) and goal.fallback else []),
    }
    unready = [one for one in live if one.state != "ready"]
    outdated = [one for one in unready if one.revision not in revisions and not _has_served(one)]
    actions += [Delete(one.id, due[one.id].reason) for one in outdated]
    # One that was found is drained if need be, once it has been reached.
    unready = [
        one for one in unready if one not in outdated and (one.state == "unhealthy" or not one.was_found)
    ]
    unready.sort(key=lambda one: (one.revision == goal.wanted.revision, _LEAST_USEFUL_FIRST.index(one.state)))
    too_many = len(ready) + len(unready) - _allowed(goal, [*ready, *unready], due)
    return [*actions, *(Delete(one.id, goal.why) for one in unready[: max(too_many, 0)])]


def _urgency(replica: Replica, due: dict[str, _Due]) -> tuple[bool, bool, bool]:
    found = due.get(replica.id)
    return bool(found), bool(found and not found.can_wait), replica.place.capacity == "spot"


def _can_fall_back(goal: Goal, live: Sequence[Replica]) -> bool:
    """Whether the revision before one that is being tried still shows that it works."""
    earlier = goal.fallback
    return bool(earlier and any(one.revision == earlier.revision and one.state == "ready" for one in live))


def _starts(
    goal: Goal, live: Sequence[Replica], due: dict[str, _Due], room: int, setbacks: Setbacks, now: float
) -> list[Start]:
    is_starting = any(one.state not in ("ready", "unhealthy") for one in live)
    if not goal.may_buy or (goal.one_at_a_time and is_starting):
        return []
    to_replace = [due[one.id].reason for one in live if one.id in due and not due[one.id].can_wait]
    kept = [one for one in live if one.id not in due or due[one.id].can_wait]
    count = min(
        goal.target - len(kept),
        _allowed(goal, live, due) - len(live),
        1 if goal.one_at_a_time else room,
        room,
    )
    placed = [(one.revision, one.place) for one in kept]
    starts: list[Start] = []
    for _ in range(count):
        is_missing = len(live) + len(starts) < goal.target
        offer = goal.wanted
        reason = goal.why if is_missing else f"To replace another. {to_replace[0]}"
        # Until a new revision has answered, it gets one replica, and the old one fills any gap.
        if goal.fallback and any(revision == offer.revision for revision, _ in placed):
            if not (is_missing and _can_fall_back(goal, live)):
                break
            offer = goal.fallback
        if not (place := _place_for(goal, offer, [place for _, place in placed], setbacks, now)):
            break
        placed.append((offer.revision, place))
        starts.append(Start(offer.revision, place, reason))
    return starts


def _place_for(goal: Goal, offer: Offer, others: list[Place], setbacks: Setbacks, now: float) -> Place | None:
    """Return a place for the floor if that is short and one is to be had, and else for the rest."""
    taken = Counter(place.zone for place in others)
    floor = min(goal.on_demand, goal.target)
    never_spot = sum(place.capacity != "spot" for place in others)
    if never_spot < floor and (place := placing.best(offer.places(never_spot=True), taken, setbacks, now)):
        return place
    has_room = len(others) - min(never_spot, floor) < goal.target - floor
    return placing.best(offer.places(), taken, setbacks, now) if has_room else None
