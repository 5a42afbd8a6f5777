"""Train on a `SpoolLoader` under a framework, from its last checkpoint up to a step, and log each batch."""

import json
import os
import sys
from pathlib import Path

import torch
from user_data import Numbers

from batchspool import SpoolLoader


class Model(torch.nn.Linear):
    def __init__(self, record):
        super().__init__(3, 1)
        self.record = record

    def forward(self, draws, index):
        self.record(draws.tolist())
        return {"loss": super().forward(draws).sum()}


def hugging_face_trainer(loader, record, folder, accumulated=1, stop=None):
    import transformers

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return loader

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **more):
            control.should_training_stop |= state.global_step == stop

    arguments = transformers.TrainingArguments(
        str(folder), num_train_epochs=3, save_steps=2, gradient_accumulation_steps=accumulated, use_cpu=True
    )
    return Trainer(Model(record), arguments, callbacks=[Stop()])


def hugging_face(loader, record, stop):
    import transformers

    # Its own `map_location` fails on a CPU rank.
    transformers.Trainer._load_optimizer_and_scheduler = lambda self, checkpoint: None
    hugging_face_trainer(loader, record, "out", stop=stop).train(Path("out/checkpoint-2").exists() or None)


def accelerate(loader, record, stop, skips=False):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model, loader = accelerator.prepare(Model(record), loader)
    step = 8 * Path("out").exists()
    if not skips:
        accelerator.register_for_checkpointing(loader)
    if step:
        accelerator.load_state("out")
    first, skipped = divmod(step, len(loader))
    if skips:
        loader.set_epoch(first)
    for epoch in range(first, 3):
        is_partial = skips and epoch == first
        for batch in accelerator.skip_first_batches(loader, skipped) if is_partial else loader:
            accelerator.backward(model(**batch)["loss"])
            if (step := step + 1) == stop:
                accelerator.save_state("out")
                return accelerator.end_training()


def skipping(loader, record, stop):
    accelerate(loader, record, stop, skips=True)


def lightning(loader, record, stop):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(record)

        def training_step(self, batch):
            return self.model(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    lightning.seed_everything(0, workers=True)
    saver = lightning.pytorch.callbacks.ModelCheckpoint("out", "saved", every_n_train_steps=8)
    trainer = lightning.Trainer(
        max_steps=stop, accelerator="cpu", devices=2, strategy="ddp", logger=False, callbacks=[saver]
    )
    trainer.fit(Module(), loader, ckpt_path=next(Path("out").glob("saved.ckpt"), None))


if __name__ == "__main__":
    with open(f"rank{os.environ['RANK']}.jsonl", "a") as log:
        made_first = SpoolLoader(Numbers(46), 4, shuffle=True, num_workers=2, queue="queue")
        globals()[sys.argv[1]](made_first, lambda rows: print(json.dumps(rows), file=log), int(sys.argv[2]))
