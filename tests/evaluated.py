"""Evaluate a chat model through an adapter at three batch sizes, and write the losses down."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

from batchspool.consumer import DatasetConsumer, call_model

framework, folder, count = sys.argv[1:]
model = transformers.AutoModelForCausalLM.from_pretrained(folder)


def hugging_face(size):
    from batchspool.consumer.hugging_face import QueueTrainer

    arguments = transformers.TrainingArguments("run", use_cpu=True)
    with DatasetConsumer(batch_size=size) as data:
        return QueueTrainer(model, arguments, data=data).evaluate()["eval_loss"]


def regression(size):
    """The loss is the mean of the rows' numbers. Return it, and the rows that the metrics saw."""
    from batchspool.consumer.hugging_face import QueueTrainer

    class Mean(torch.nn.Linear):
        def forward(self, labels):
            return {"loss": labels.mean(), "logits": labels}

    with DatasetConsumer(batch_size=size) as data:
        found = QueueTrainer(
            Mean(1, 1),
            transformers.TrainingArguments("run", use_cpu=True),
            data=data,
            inputs=lambda batch: {"labels": batch["row"].float()},
            compute_metrics=lambda seen: {"rows": sorted(seen.predictions.tolist())},
        ).evaluate()
    return found["eval_loss"], found["eval_rows"]


def lightning(size):
    from lightning import LightningModule, Trainer

    from batchspool.consumer.lightning import QueueDataModule

    class Module(LightningModule):
        def validation_step(self, batch):
            loss, labels = call_model(model, batch).loss.nan_to_num(), int((batch["labels"] != -100).sum())
            self.log("loss", loss, batch_size=float(labels), sync_dist=True)

    trainer = Trainer(accelerator="cpu", devices=int(count), logger=False)
    return trainer.validate(Module(), QueueDataModule(batch_size=size))[0]["loss"]


losses = [globals()[framework](size) for size in (1, 2, 5)]
if os.environ.get("RANK", "0") == "0":
    Path("losses.json").write_text(json.dumps(losses))
if torch.distributed.is_initialized():  # gloo's threads can abort a process that exits with them running.
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
