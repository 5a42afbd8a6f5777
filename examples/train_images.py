"""An image classifier on a `Dataset` with random augmentation. Kill it at any moment and run it again:
it ends with the same weights as if nothing had happened.

python examples/train_images.py 4
"""

import os
import random
import sys
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn

from batchspool import SpoolLoader


class Digits(torch.utils.data.Dataset):
    """Printed digits, each time shifted, turned and speckled anew."""

    def __init__(self, count):
        self.count = count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image, digit = Image.new("L", (24, 24)), index % 10
        ImageDraw.Draw(image).text(np.random.uniform(4, 10, 2).tolist(), str(digit), 255)  # noqa: NPY002
        pixels = torch.tensor(np.array(image.rotate(random.uniform(-20, 20), Image.BILINEAR))) / 255
        return pixels[None] + 0.1 * torch.randn(1, 24, 24), digit


epochs, checkpoint = int(sys.argv[1]), Path("out/images.pt")
checkpoint.parent.mkdir(exist_ok=True)
torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 64, 5), nn.ReLU()),
    *(nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
loader = SpoolLoader(Digits(2000), batch_size=32, shuffle=True, num_workers=2)
parts = {"model": model, "optimizer": optimizer, "loader": loader}


def save():
    torch.save({name: part.state_dict() for name, part in parts.items()}, draft := f"{checkpoint}.draft")
    os.replace(draft, checkpoint)


if checkpoint.exists():
    for name, state in torch.load(checkpoint).items():
        parts[name].load_state_dict(state)
    print(f"resuming in epoch {loader.epoch}")

for epoch in range(loader.epoch, epochs):
    for step, (images, digits) in enumerate(loader, 1):
        nn.functional.cross_entropy(model(images), digits).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            save()
    save()
    print(f"epoch {epoch} done", flush=True)

with torch.no_grad(), SpoolLoader(Digits(500), batch_size=100, seed=1) as fresh:
    right = sum(int((model(images).argmax(1) == digits).sum()) for images, digits in fresh)
print(f"{right / 500:.0%} of new images are right")
