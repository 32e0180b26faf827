"""Finding out, by trying the user's functions, what the weights are and where the gradients go."""

from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from tinygrad_mlp.check.common.differences import FiniteDifferences, Point, perturbed
from tinygrad_mlp.check.common.reference import is_float, precision_of
from tinygrad_mlp.check.common.report import listing
from tinygrad_mlp.check.handwritten.matching import Offer, matched
from tinygrad_mlp.check.handwritten.subject import Subject
from tinygrad_mlp.check.handwritten.update import UpdateSubject
from tinygrad_mlp.check.handwritten.weights import (
    HeldWeights,
    Keys,
    Weights,
    fetch,
    floats,
    form,
    is_named_as_weight,
    numbers_in,
)
from tinygrad_mlp.engine.core import Tensor
from tinygrad_mlp.engine.dispatch import Array
from tinygrad_mlp.engine.objects import spelled
from tinygrad_mlp.engine.trees import leaves_like, leaves_with_paths, map_leaves


class _Trial(NamedTuple):
    """One run of the backward pass at `point`."""

    point: Point
    result: Any
    stored: list[Offer]
    changed: set[int]  # the weights that it changed
    kept: set[Keys]  # where in the result those same weights are


def discover(subject: Subject) -> None:
    """Tell `subject` its weights, and where to read the gradient of each."""
    found = numbers_in(subject.params)
    if is_plain := _is_plain(subject):
        subject.hold(Weights(subject.params, found))
    else:
        subject.hold(_held(subject, _influential(subject, found)))
    trial = _trial(subject)
    if isinstance(subject, UpdateSubject):
        claimed = _find_step(subject, trial)
    else:
        claimed = _find_gradients(subject, trial, is_plain)
    if not is_plain:
        _drop_data(subject, claimed)
    subject.require_repeatable()
    subject.settle_draws()


def _is_plain(subject: Subject) -> bool:
    """Whether params is nothing but weights, which the functions take as an argument."""
    return 0 in subject.loss_call.picks and all(
        isinstance(leaf, np.ndarray | Tensor)
        or (isinstance(leaf, Real) and not (len(path) > 2 and isinstance(path[-1], str)))
        for path, leaf in leaves_with_paths(subject.params)
    )


def _held(subject: Subject, found: dict[Keys, Any]) -> HeldWeights:
    return HeldWeights(subject.params, found, subject.backup.things)


def _is_expected(subject: Subject, keys: Keys, plainly: bool = False) -> bool:
    """Whether this must have a gradient. Something else that the loss depends on may be data."""
    value = fetch(subject.params, keys)
    is_listed = isinstance(subject.params, list | tuple | np.ndarray) and not any(
        isinstance(key, str) for key in keys
    )
    return is_listed or keys in subject.required or is_named_as_weight(keys, value, plainly)


def _influential(subject: Subject, found: dict[Keys, Any]) -> dict[Keys, Any]:
    """What the loss depends on and leaves as it is, unlike a cache or a running mean."""
    distinct: dict[Any, Keys] = {}
    for keys, x in found.items():
        is_usable = not isinstance(x, Tensor) and np.size(x)
        if is_usable and (np.asarray(x).dtype.kind == "f" or _is_expected(subject, keys)):
            distinct.setdefault(keys if isinstance(x, Real) else id(x), keys)
    subject.hold(_held(subject, {keys: found[keys] for keys in distinct.values()}))
    rng = np.random.default_rng(0)
    # Behind weights that are all zero, nothing has any influence.
    base = [
        x.astype(float) if x.any() or not x.ndim else rng.uniform(0, 0.1, x.shape)
        for x in subject.given
    ]
    with subject.undone():
        subject.loss_from(arguments := subject.arguments(base))
        stays = [*map(np.array_equal, subject.weights.read(arguments[0], base), base)]
    centre, kept = subject.loss(base), {}
    for k, (keys, x) in enumerate(zip(distinct.values(), base, strict=True)):
        moved = np.asarray(x + rng.uniform(0.01, 0.1, x.shape) * (abs(x) + 0.01))
        # A bias ahead of batch normalization has no influence, and is a weight all the same.
        is_weight = _is_expected(subject, keys, plainly=True)
        with suppress(Exception):  # a setting that cannot take this value
            is_weight = is_weight or subject.loss([*base[:k], moved, *base[k + 1 :]]) != centre
        if is_weight and (stays[k] or (subject.is_combined and _is_expected(subject, keys))):
            kept[keys] = found[keys]
    return kept


def _drop_data(subject: Subject, claimed: set[int]) -> None:
    found = [*subject.weights.found.items()]
    kept = [k for k, (keys, _) in enumerate(found) if k in claimed or _is_expected(subject, keys)]
    if data := [
        name for k, name in enumerate(subject.names) if k not in kept and subject.given[k].ndim
    ]:
        subject.notes.append(f"Taken for data, as no gradient was found: {listing(data)}.")
    subject.sources = {kept.index(k): keys for k, keys in subject.sources.items()}
    subject.hold(_held(subject, dict(found[k] for k in kept)))


def _trial(subject: Subject) -> _Trial:
    point = [array.astype(np.float64) for array in subject.given]
    # All that is not yet known to be data must keep its value, but for weights that start at zero.
    point = [
        new if _is_expected(subject, keys) else old
        for keys, old, new in zip(subject.weights.found, point, perturbed(point, 1e-2), strict=True)
    ]
    before: dict[Keys, tuple[Any, Array]] = {}

    def look(params: Any) -> None:
        before.update({keys: (x, floats(x, "")) for keys, x in _real(params).items()})

    def is_new(keys: Keys, x: Any) -> bool:
        old, values = before.get(keys, (None, np.zeros(0)))
        return keys not in subject.weights.found and (x is not old or not np.array_equal(x, values))

    with subject.backup:  # in full, which shows what later calls are likely to change
        _, result, params = subject.run(point, look)
        _require_copies(subject, point)
        stored = [
            Offer((1, *keys), keys, floats(x, ""))
            for keys, x in _real(params).items()
            if is_new(keys, x)
        ]
        after = subject.weights.read(params, point)
        changed = {k for k, x in enumerate(point) if not np.array_equal(after[k], x)}
        kept = {keys for keys, x in _real(result).items() if any(x is own for own in after)}
        return _Trial(
            point,
            map_leaves(lambda x: x.copy() if is_float(x) else x, result),
            stored,
            changed,
            kept,
        )


def _find_step(subject: UpdateSubject, trial: _Trial) -> set[int]:
    place = _mirror_in(subject, trial.result, allows_none=False)
    # A step that works in place may well return something else, such as its gradients.
    if place is not None and (not trial.changed or trial.kept):
        subject.returned_at = place
        return {*range(len(trial.point))}
    if not trial.changed and isinstance(trial.result, tuple | list | dict):
        raise ValueError(
            "Your training step must change params, or return new ones in the same structure: "
            f"params is {form(subject.params)}, but it returned {form(trial.result)}."
        )
    return trial.changed


def _find_gradients(subject: Subject, trial: _Trial, is_plain: bool) -> set[int]:
    point, result, everything = trial.point, trial.result, range(len(trial.point))
    if (place := _mirror_in(subject, result, allows_none=True)) is not None:
        subject.sources = {k: (0, *place, *keys) for k, keys in enumerate(subject.weights.found)}
        return {*everything}
    names = dict(enumerate(subject.result_names() if isinstance(result, tuple | list) else ()))
    returned = [
        Offer((0, *keys), (*(names.get(key) or key for key in keys[:1]), *keys[1:]), floats(x, ""))
        for keys, x in _real(result).items()
    ]
    differences = FiniteDifferences(subject.loss, point, precision_of(subject.raw_loss(point)))
    pairs, guessed = matched(
        dict(zip(subject.weights.found, point, strict=True)),
        returned + trial.stored,
        lambda k: differences.gradient_of({k: 1}, 1e-4, each_element=False),
        [
            k
            for k, keys in enumerate(subject.weights.found)
            if is_plain or _is_expected(subject, keys)
        ],
    )
    stepped = trial.changed if subject.lr else set()
    missing = [subject.names[k] for k in everything if k not in pairs]
    if not (pairs or stepped) or (is_plain and missing):
        stored = f", and stored {listing(map(_called, trial.stored))}" if trial.stored else ""
        raise ValueError(
            f"No gradient was found for {listing(missing)}. Return them in the same structure as "
            f"params, or {_how_to_name(missing[0])} Now params is {form(subject.params)}, and "
            f"your {subject.role} returned {form(result)}{stored}."
            + " If it updates the weights, use verify_update."
            * bool(trial.changed)
        )
    subject.sources = {k: offer.keys for k, offer in pairs.items()}
    if guessed:
        guesses = listing(f"{_called(pairs[k])} for {subject.names[k]}" for k in guessed)
        subject.notes.append(
            f"Among gradients of one shape, the order had to decide: {guesses}. If that is not "
            f"what you meant, {_how_to_name(subject.names[guessed[0]])}"
        )
    return {*pairs, *stepped}


def _mirror_in(subject: Subject, result: Any, allows_none: bool) -> Keys | None:
    """Where a result has the structure of params: as a whole, or in one part of a pair."""
    if not _is_tree_of_weights(subject):
        return None
    skeleton = subject.weights.filled([0] * len(subject.given))
    places: list[Keys] = [
        (),
        *((k,) for k in range(len(result) if isinstance(result, tuple) else 0)),
    ]
    for place in places:
        part = fetch(result, place)
        with suppress(ValueError):
            found = leaves_like(skeleton, part, "result")
            ranks = [floats(x, "").ndim if x is not None or not allows_none else -1 for x in found]
            fits = all(rank or not x.ndim for rank, x in zip(ranks, subject.given, strict=True))
            is_whole = allows_none and not place and not subject.is_combined
            if part is not None and (is_whole or (fits and min(ranks) >= 0)):
                return place
    return None


def _is_tree_of_weights(subject: Subject) -> bool:
    places = subject.weights.found
    return all(
        any(path[:n] in places for n in range(len(path) + 1))
        for path, _ in leaves_with_paths(subject.params)
    )


def _require_copies(subject: Subject, point: Point) -> None:
    """Raise if a function that was given copies changed the originals. It may load them there."""
    if isinstance(subject.weights, HeldWeights):
        return
    for own, *allowed in zip(subject.weights.found.values(), subject.given, point, strict=True):
        array = own.numpy() if isinstance(own, Tensor) else own
        if is_float(array) and not any(
            np.array_equal(array, x.astype(array.dtype), equal_nan=True) for x in allowed
        ):
            raise ValueError(
                f"Your loss or {subject.role} changed the original weights (now restored), not "
                "the copies that it was given. Take the weights from its first argument."
            )


def _real(root: Any) -> dict[Keys, Any]:
    found = numbers_in(root).items()
    return {k: x for k, x in found if not isinstance(x, np.ndarray) or x.dtype.kind in "biuf"}


def _called(offer: Offer) -> str:
    return (
        f"result{spelled(offer.keys[1:])}"
        if offer.is_returned
        else spelled(offer.words).lstrip(".")
    )


def _how_to_name(name: str) -> str:
    return (
        f"name each after its weight, as `d{name.rpartition('.')[2]}`, in a dict or an attribute."
    )
