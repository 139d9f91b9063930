"""From boxes to keypoints. A box says neither where the hips are nor which way is up, so several crops are tried.

A photo has a budget of looks, and the people who are hardest to see get most of it.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from funcs.mesh.photo.crop_voting import Look, merged
from funcs.mesh.photo.crops import Picture
from models.mesh.keypoints import Keypoints, are_one_person

Looker = Callable[[Picture, np.ndarray, np.ndarray, bool, bool], Look]  # box, crop, mirrored, with the silhouette

POOR, FAIR, CLEAR, UNMISTAKABLE = -0.3, 0.4, 1.0, 1.4  # merits
PROMINENT = 0.6  # of the largest box's diagonal
TURNS = (180, 65, -65, 120, -120)  # degrees
ZOOMS = (1, 0.85, 0.85, 1, 0.72, 1.12)  # of the successive looks at the crop that the model asks for
SECOND_CHOICE = 0.35  # the score that a box needs when its best looks found another box's person


@dataclass
class _Person:
    look: Callable[[np.ndarray, bool, bool], Look]
    box: np.ndarray
    is_cut_off: bool
    looks: list[Look] = field(default_factory=list)
    refinements: int = 0
    was_turned: bool = False

    @property
    def best(self) -> Look:
        return max(self.looks, key=lambda look: look.merit)

    def try_crop(self, cut_off: float = 0, degrees: float = 0) -> None:
        """`cut_off` is 0 if the box holds the whole body, 1 if it ends at the thighs, and 2 if at the chest."""
        (left, top), (width, height) = self.box[:2], self.box[2:] - self.box[:2]
        side = max(height, 0.8 * width)
        drop = np.interp(cut_off, (0, 1, 2), (0.5 if degrees else 0.55, 0.85, 1.4))
        radius = np.interp(cut_off, (0, 1, 2), (0.52 * np.hypot(width, height), 0.95 * side, 1.5 * side))
        centre, angle = np.array([left + width / 2, top + drop * height]), np.radians(degrees)
        crop = np.array([centre, centre + radius * np.array([np.sin(angle), -np.cos(angle)])])
        self.looks.append(self.look(crop, len(self.looks) % 2 == 1, False))

    def refine(self, start: Look | None = None) -> None:
        (centre, top), turn = (start or self.best).crop, self.refinements
        crop = np.array([centre, centre + ZOOMS[turn % len(ZOOMS)] * (top - centre)])
        self.looks.append(self.look(crop, turn % 2 == 0, turn == 0))
        self.refinements += 1


Steps = Iterator[Callable[[], None]]


def _upright(person: _Person) -> Steps:
    width, height = person.box[2:] - person.box[:2]
    is_portrait = person.is_cut_off and height < 2 * width
    for cut_off in (1.2, 0.5, 2) if is_portrait else (0.5, 1.2):
        if person.best.merit < CLEAR or (is_portrait and cut_off == 1.2):
            yield partial(person.try_crop, cut_off)
    yield person.refine


def _turned(person: _Person, below: float) -> Steps:
    """The model finds an upright body even in a handstand, so a fair upright answer does not rule the others out."""
    if person.was_turned or person.best.merit >= below:
        return
    person.was_turned, first = True, len(person.looks)
    yield from (partial(person.try_crop, 0, degrees) for degrees in TURNS)
    if person.best.merit < POOR and not person.is_cut_off:  # the rest may be behind something
        yield partial(person.try_crop, 2)
    rival = max(person.looks[first:], key=lambda look: look.merit)
    if rival.merit > person.best.merit - 1.5:  # a first look is seldom framed well, and gains about this much
        person.refinements = 0
        yield partial(person.refine, rival)


def _refined(people: Sequence[_Person], counts: range) -> Steps:
    for count in counts:
        yield from (person.refine for person in people if person.refinements < count)


def _plan(people: Sequence[_Person]) -> Steps:
    """The looks after each person's first, most useful first. Each is chosen once the last has been taken."""
    sizes = np.array([np.linalg.norm(person.box[2:] - person.box[:2]) for person in people])
    prominent = [people[index] for index in np.argsort(-sizes) if sizes[index] > PROMINENT * sizes.max()]
    for person in people:
        yield from _upright(person)
    for person in prominent[:2]:
        yield from _turned(person, FAIR)
    yield from _refined(people, range(2, 3))
    for person in prominent:
        yield from _turned(person, UNMISTAKABLE)
    yield from _refined(prominent, range(2, 5))
    for person in people:
        yield from _turned(person, POOR)
    yield from _refined(people, range(2, 5))
    yield from _refined([person for person in people if person.best.merit < CLEAR], range(5, len(ZOOMS) + 1))


def search(look: Looker, picture: Picture, boxes: np.ndarray, budget: int) -> list[Keypoints | None]:
    if not len(boxes):
        return []
    people = [_Person(partial(look, picture, box), box, picture.cuts_off(box)) for box in boxes.astype(float)]
    for person in people:
        person.try_crop()
    for _, step in zip(range(budget - len(people)), _plan(people), strict=False):
        step()

    found: list[Keypoints | None] = [None] * len(people)
    for index, person in sorted(enumerate(people), key=lambda entry: -entry[1].best.merit):
        taken = [other for other in found if other]
        own = [look for look in person.looks if not any(are_one_person(other, look.pixels) for other in taken)]
        if own:
            seen = merged(own, person.box, picture)
            if seen.score >= SECOND_CHOICE or any(look is person.best for look in own):
                found[index] = seen
    return found
