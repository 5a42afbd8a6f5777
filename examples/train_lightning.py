"""Lightning, on as many devices as the second argument says. Run it again and it resumes.

batchspool produce causal_lm &
python examples/train_lightning.py 100 2
"""

import sys

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from batchspool.consumer import DatasetConsumer
from batchspool.consumer.lightning import QueueDataModule


class Bigram(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        self.model = nn.Sequential(nn.Embedding(vocab_size, 32), nn.Linear(32, vocab_size))

    def training_step(self, batch):
        return nn.functional.cross_entropy(self.model(batch["x"]).flatten(0, 1), batch["y"].flatten())

    def validation_step(self, batch):
        # Weighted by the labels, so that it is the same for any batch size. A filler row has none.
        logits, labels = self.model(batch["x"]).flatten(0, 1), batch["y"].flatten()
        total, count = (
            nn.functional.cross_entropy(logits, labels, reduction="sum"),
            int((labels != -100).sum()),
        )
        # A float, since Lightning would round an integer's mean over the ranks down.
        self.log("val_loss", total / max(count, 1), batch_size=float(count), prog_bar=True, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


steps, devices = int(sys.argv[1]), int(sys.argv[2])
with DatasetConsumer("queue") as data:
    model = Bigram(data.meta["vocab_size"])

trainer = lightning.Trainer(
    max_steps=steps,
    devices=devices,
    accumulate_grad_batches=2,
    val_check_interval=4,
    callbacks=[ModelCheckpoint("out/lightning", every_n_train_steps=2, save_last=True)],
    logger=False,
)
trainer.fit(model, QueueDataModule("queue"), ckpt_path="last")
