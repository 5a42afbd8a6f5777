"""What trainers must have in common to share batches, and how to say where they differ."""

from collections.abc import Mapping
from typing import Any

from ...common.format.stream import differences
from ..randomness import global_generators_kept
from .objects import ObjectHasher
from .order import Order
from .recipe import Recipe, layers_of


def identity_of(recipe: Recipe, dataset_id: str | None) -> dict[str, Any]:
    """Return the settings and hashes that decide a recipe's batches, with `details` for messages.

    Without a `dataset_id`, that reads all the objects' data.
    """
    known = recipe.settings() | {
        "bad_examples": "skip" if recipe.skips else "raise",
        "unused": recipe.unused,
    }
    hasher = ObjectHasher(thorough=True, samplers=list(layers_of(recipe.sampler)))
    if recipe.sampler is not None:  # Which also shows the state of its generators.
        with global_generators_kept():
            first = Order(recipe).epoch(0)
        known["the hash of the first epoch's order"] = hasher.hash([first.listed, first.bounds])[:12]
    if dataset_id is not None:
        return known | {"dataset_id": dataset_id, "details": {}}
    for name in ("dataset", "collate_fn", "worker_init_fn", "sampler"):
        known[f"the hash of {name}"] = hasher.hash(getattr(recipe, name))[:12]
    attributes = getattr(recipe.dataset, "__dict__", {}).items()
    hashes = {name: hasher.hash(part)[:12] for name, part in attributes}
    return known | {"details": {"attributes": hashes, "unreadable": sorted(hasher.unreadable)}}


def binding(identity: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of an identity that must be equal."""
    return {key: value for key, value in identity.items() if key != "details"}


def explain(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> str:
    """Return sentences on why a loader cannot take the batches of a queue."""
    mine, other = (own["details"].get("attributes") for own in (ours, theirs))
    names = [name for name in mine | other if mine.get(name) != other.get(name)] if mine and other else []
    advice = " If these do give the same batches, say so with the same dataset_id on both sides."
    return (
        f"{differences(binding(ours), binding(theirs), 'this loader', 'the queue')}. "
        + f"They differ in {', '.join(f'dataset.{name}' for name in names)}. " * bool(names)
        + "Give each dataset a queue of its own."
        + advice * ("dataset_id" not in ours or "dataset_id" not in theirs)
    )
