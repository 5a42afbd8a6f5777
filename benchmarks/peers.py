"""What people use instead, set up as well as their docs allow."""

from contextlib import contextmanager

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from batchspool.producers import load_provider


class Endless(IterableDataset):
    def __init__(self, make_batch):
        self.make_batch = make_batch

    def __iter__(self):
        while True:
            yield self.make_batch()


def behind_dataloader(make_batch):
    """One worker that hands over whole batches, which is far faster than collating examples."""
    options = {"num_workers": 1, "prefetch_factor": 4, "multiprocessing_context": "fork"}
    return iter(DataLoader(Endless(make_batch), batch_size=None, **options)).__next__


def transformers_batches(config):
    """BERT masking by `DataCollatorForLanguageModeling`, on the same corpus and shape as `config`."""
    from tokenizers import Tokenizer, models
    from transformers import DataCollatorForLanguageModeling, PreTrainedTokenizerFast

    provider = load_provider(config)
    rows, width = provider.config.batch_size, provider.config.block_size
    windows = torch.from_numpy(provider.tokens_of("train").astype(np.int64)).unfold(0, width, 1)
    size = provider.own_meta["vocab_size"]
    vocabulary = {**{f"t{n}": n for n in range(size - 1)}, "[MASK]": size - 1}

    class Sized(PreTrainedTokenizerFast):
        def __len__(self):  # The collator asks for every batch.
            return size

    tokenizer = Sized(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "t0")), mask_token="[MASK]")
    collator = DataCollatorForLanguageModeling(tokenizer)
    no_special_tokens = torch.zeros(rows, width, dtype=torch.bool)

    def make_batch():
        batch = windows.index_select(0, torch.randint(len(windows), (rows,)))
        x, y = collator.torch_mask_tokens(batch, special_tokens_mask=no_special_tokens)
        return {"x": x, "y": y}

    return make_batch


@contextmanager
def transformers_masking(config):
    yield behind_dataloader(transformers_batches(config))
