"""The level between exact and inexact: floats may round otherwise, and nothing else may change."""

import secrets

import numpy as np
import pytest
import torch

from batchspool import SpoolLoader
from batchspool.common.errors import StreamMismatchError
from batchspool.common.format.stream import changed_batches
from batchspool.producers import DataProviderBase, ProviderError
from batchspool.producers.serving.preflight import run_preflight


def jitter(size):
    return 1 + size * np.random.default_rng().standard_normal(32)


class Latents(DataProviderBase):
    reproducible = "within_rounding"
    noise, first_class, tips, names, made = 1e-3, 0, False, ("latents", "classes"), 0

    def sample_batch(self, split, rng):
        self.made += 1
        classes = rng.integers(9, size=(16, 32)) + self.first_class
        classes[0, 0] += secrets.randbelow(2**30) * self.tips
        batch = {"latents": rng.standard_normal((16, 32)) * jitter(self.noise), "classes": classes}
        return {name: batch[name] for name in self.names}


def meta_of(**attributes):
    return run_preflight(type("Latents", (Latents,), attributes)()).meta


@pytest.mark.parametrize("collated", [False, True])
def test_only_rounding_may_differ(collated):
    first = meta_of(collated=collated)
    assert (first.reproducible, first.batches_per_file) == ("within_rounding", 100)
    assert changed_batches(first, meta_of(collated=collated), "", "") is None
    assert changed_batches(first, meta_of(collated=collated, first_class=1), "", "")
    assert meta_of(collated=collated, tips=True, rounded_fields=("classes",))
    assert meta_of(collated=collated, names=("latents",))
    with pytest.raises(ProviderError, match="latents .by more than rounding"):
        meta_of(collated=collated, noise=0.5)
    with pytest.raises(ProviderError, match="not reproducible"):
        meta_of(collated=collated, tips=True)
    with pytest.raises(ProviderError, match="within_rounding"):
        meta_of(collated=collated, reproducible=True)


def test_checks_cost_a_few_batches_and_not_several_files():
    run_preflight(provider := Latents())
    assert provider.made < 15


def test_saved_state_survives_a_change_of_level_and_a_misspelt_one_is_refused():
    assert changed_batches(meta_of(noise=0, reproducible=True), meta_of(), "", "") is None
    with pytest.raises(ProviderError, match="not 'rounding'"):
        meta_of(reproducible="rounding")


class Encoded(torch.utils.data.Dataset):
    def __init__(self, noise, name="image"):
        self.noise, self.name = noise, name

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return (index + 1) * jitter(self.noise), f"{self.name} {index}"


def test_dataset_of_latents_resumes_and_its_exact_parts_are_still_checked():
    def loader(*arguments):
        options = {"seed": 0, "reproducible": "within_rounding", "dataset_id": "latents"}
        return SpoolLoader(Encoded(*arguments), batch_size=2, shuffle=True, **options)

    with (
        loader(1e-3) as first,
        loader(1e-3) as resumed,
        loader(1e-3, "other") as other,
        loader(0.5) as noisy,
    ):
        next(batches := iter(first))
        for own in (resumed, other):
            own.load_state_dict(first.state_dict())
        assert [names for _, names in resumed] == [names for _, names in batches]
        with pytest.raises(StreamMismatchError):
            list(other)
        with pytest.raises(ProviderError):
            list(noisy)
