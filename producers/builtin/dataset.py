"""Any map-style PyTorch dataset, collated as `DataLoader` would: the stream behind `SpoolLoader`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, ValidationInfo, field_validator

from ...common.config import Settings, folder_of, validate
from ...common.errors import ConfigError, ExampleError
from ...common.format.collated import ERROR, Noted
from ...common.format.meta import Reproducible
from ...common.protocol.directory import SPLITS
from .. import worker
from ..base import DataProviderBase, FileRequest
from ..datasets.examples import Fetcher
from ..datasets.identity import identity_of
from ..datasets.order import Order, Route
from ..datasets.recipe import Recipe
from ..fingerprint import NOT_CONTENT
from ..plugins import find_function


class Function(Settings):
    """A function that a config names. Like a provider's class, it counts by its name, wherever it is."""

    name: str
    call: Annotated[Callable[..., Any], NOT_CONTENT]


class DatasetSettings(DataProviderBase.Config):
    """Those that `SpoolLoader` has too."""

    reproducible: Annotated[Reproducible, NOT_CONTENT] = Field(
        True,
        description='`"within_rounding"` if floats may round otherwise, as on a GPU. False for any change.',
    )
    dataset_id: str | None = Field(
        None, description="A name that a `SpoolLoader` must match, in place of a hash of the objects."
    )


class DatasetProvider(DataProviderBase):
    """Each split goes through its dataset in epochs. Draws follow from the seed and the batch."""

    type_name = "dataset"
    size_independent = collated = is_known_pure = True

    class Config(DatasetSettings):
        dataset: Function = Field(
            description='As in `"my_data.py:make"`. `make(split)` returns a dataset, or None for no `val`.'
        )
        collate_fn: Function | None = Field(None, description="Named likewise. By default torch's own.")
        shuffle: bool = Field(False, description="Give `train` another order in each epoch.")
        drop_last: bool = Field(False, description="Leave out the short last batch of `train`.")
        bad_examples: Literal["raise", "skip"] = Field(
            "raise", description='With `"skip"`, an example that raises is replaced by another.'
        )

        @field_validator("dataset", "collate_fn", mode="before")
        @classmethod
        def _find(cls, spec: Any, info: ValidationInfo) -> Any:
            found = find_function(spec, folder_of(info)) if isinstance(spec, str) else spec
            return (
                {"name": getattr(found, "__name__", type(found).__name__), "call": found}
                if callable(found)
                else found
            )

    config: Config

    @classmethod
    def content_settings(cls, config: Any) -> dict[str, Any]:
        settings = super().content_settings(config) | {"batch_size": config.batch_size}
        return {key: value for key, value in settings.items() if key != "block_size"}

    def recipes(self) -> dict[str, Recipe]:
        """Return each split's dataset and arguments."""
        config, recipes = self.config, {}
        for split in SPLITS:
            dataset, is_train = config.dataset.call(split), split == "train"
            if dataset is None and is_train:
                raise ConfigError(
                    f'{config.dataset.name}("train") must return a dataset, and it returned None'
                )
            if dataset is not None:
                recipes[split] = Recipe.of(
                    dataset,
                    seed=config.seed,
                    bad_examples=config.bad_examples,
                    batch_size=config.batch_size,
                    shuffle=config.shuffle and is_train,
                    drop_last=config.drop_last and is_train,
                    collate_fn=config.collate_fn.call if config.collate_fn else None,
                )
        return recipes

    def identity(self, recipe: Recipe) -> dict[str, Any]:
        """Return what a `SpoolLoader` compares with its own dataset before it takes these batches."""
        return identity_of(recipe, self.config.dataset_id)

    def setup(self) -> None:
        self.file_batches = 1  # Any may be slow. A producer chooses another number once it has timed some.
        if worker.place.workers:  # As in DataLoader's workers, which would otherwise crowd each other out.
            torch.set_num_threads(1)
        self.reproducible, self._recipes = self.config.reproducible, self.recipes()
        self._identities = {split: self.identity(recipe) for split, recipe in self._recipes.items()}
        self._parts = {split: (Order(recipe), Fetcher(recipe)) for split, recipe in self._recipes.items()}

    @cached_property
    def split_names(self) -> Sequence[str]:
        return list(self._recipes)

    def build_meta(self) -> dict[str, Any]:
        fixed = {split: recipe for split, recipe in self._recipes.items() if recipe.sampler is None}
        rows = {split: recipe.count_batches() * self.config.batch_size for split, recipe in fixed.items()}
        return {"datasets": self._identities, "rows_per_epoch": rows}

    def sample_file(self, request: FileRequest) -> Iterator[Noted]:
        route, size = validate(Route, request.controls), self.config.batch_size
        order, fetcher = self._parts[request.split]
        for index in range(request.first_row // size, (request.first_row + request.rows) // size):
            step = order.step(route, index)
            note: dict[str, Any] = {"batches_in_epoch": step.epoch.batches}
            try:
                batch, skipped = fetcher.batch(step)
            except ExampleError as error:
                yield Noted(None, note | {ERROR: str(error)})
            else:
                yield Noted(batch, note | {"skipped": skipped} if skipped else note)

    def why_not_reproducible(self, differing: list[str]) -> str:
        return (
            "the dataset gave two different first batches for one seed, so a resumed run would see other "
            "data. The generators of random, np.random and torch are seeded for each batch, as are those "
            "that the dataset and collate_fn keep. Look for np.random.default_rng() with no seed inside a "
            "call, a counter or an iterator, the clock, or a transform that edits stored data in place. If "
            "that is as you want it, set reproducible=False: the order stays exact, and the values do not. "
            'If only the rounding of floats differs, set reproducible="within_rounding".'
        )
