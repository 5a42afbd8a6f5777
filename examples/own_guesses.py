"""A model in the loop: producers corrupt text with the guesses of the trainer's newest checkpoint, so that
it learns to mend its own mistakes. The guessing costs the trainer nothing.

batchspool produce examples/own_guesses.toml &
python examples/own_guesses.py 600
"""

import sys
import uuid
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from pydantic import Field
from torch import nn

from batchspool.consumer import DatasetConsumer
from batchspool.producers import CharDiffusion


class Guesser(nn.Module):
    def __init__(self, vocab_size):
        super().__init__()
        self.embed = nn.Embedding(vocab_size, 32)
        self.layers = nn.Sequential(
            nn.Conv1d(32, 128, 7, padding=3), nn.GELU(), nn.Conv1d(128, vocab_size, 1)
        )

    def forward(self, ids):
        return self.layers(self.embed(ids).transpose(1, 2))  # (rows, vocabulary, T)


class OwnGuesses(CharDiffusion):
    reproducible = False  # A model's rounding differs between machines, and that can change a guess.

    class Config(CharDiffusion.Config):
        guessed_share: float = Field(0.5, ge=0, le=1, description="Masks that a guess replaces.")

    def setup(self):  # Once in each worker.
        super().setup()
        torch.set_num_threads(1)
        self.model, self.loaded = Guesser(self.corpus.vocabulary.size), None

    def sample_file(self, request):
        request.accept_controls("checkpoint")
        rows = super().sample_file(replace(request, controls={}))
        if not (checkpoint := request.controls.get("checkpoint")):
            return rows
        if checkpoint != self.loaded:
            self.model.load_state_dict(torch.load(checkpoint))
            self.loaded = checkpoint
        mask_id = self.corpus.vocabulary.ids["mask"]
        with torch.no_grad():
            guesses = self.model(torch.from_numpy(rows["x"]).long())[:, :mask_id].argmax(1).numpy()
        guessed = (rows["x"] == mask_id) & (request.rng.random(guesses.shape) < self.config.guessed_share)
        return rows | {"x": np.where(guessed, guesses, rows["x"])}


def train(steps, publish_every=200):
    out = Path("out/own_guesses").absolute()
    out.mkdir(parents=True, exist_ok=True)
    with DatasetConsumer("queue") as data:
        model = Guesser(data.meta["vocab_size"])
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
        for step, batch in zip(range(1, steps + 1), data, strict=False):
            loss = nn.functional.cross_entropy(model(batch["x"]), batch["y"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % publish_every == 0:
                masks = (batch["x"] == data.meta["mask_token_id"]).sum() / (batch["y"] >= 0).sum()
                print(f"step {step}: loss {loss.item():.3f}, {masks:.0%} of the labelled tokens are masks")
                # The same controls must always mean the same data, so each checkpoint gets a new name.
                checkpoint = out / f"step-{step}-{uuid.uuid4().hex[:8]}.pt"
                torch.save(model.state_dict(), checkpoint)
                data.steer({"checkpoint": str(checkpoint)})


if __name__ == "__main__":
    train(*map(int, sys.argv[1:]))
