"""Each framework trains on a `SpoolLoader`, and resumes from its own checkpoints to the same batches."""

import json
import sys

import lightning
import pytest
import torch
from support import TESTS, ranks
from user_data import Numbers

from batchspool import SpoolLoader


def steps_of(world, epochs=3):
    """Return each rank's batches, as framework_run.py records them."""
    found = []
    for rank in range(world):
        with SpoolLoader(Numbers(46), 4, shuffle=True, rank=rank, world_size=world) as loader:
            found.append([batch["draws"].tolist() for _ in range(epochs) for batch in loader])
    return found


@pytest.mark.parametrize("name", ["accelerate", "skipping", "hugging_face", "lightning"])
def test_two_ranks_resume_in_the_middle_of_an_epoch(command, tmp_path, name):
    for stop in (8, 18):
        program = (sys.executable, TESTS / "framework_run.py", name, stop)
        for started in [command(*program, env=env | {"CUDA_VISIBLE_DEVICES": ""}) for env in ranks(2)]:
            started.succeeds()
    logs = [(tmp_path / f"rank{rank}.jsonl").read_text().splitlines() for rank in range(2)]
    assert [[*map(json.loads, log)] for log in logs] == steps_of(2)


class Recorder(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen, self.validated = torch.nn.Parameter(torch.ones(1)), [], []

    def training_step(self, batch):
        self.seen.append(batch["draws"].tolist())
        return self.weight.sum()

    def validation_step(self, batch):
        self.validated += batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "when", [{"every_n_train_steps": 6}, {"every_n_epochs": 1}], ids=["steps", "epochs"]
)
def test_lightning_resumes_from_each_checkpoint_and_validates_whole_epochs(loader, tmp_path, when):
    def fit(checkpoint=None, callbacks=()):
        options = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": bool(callbacks)}
        trainer = lightning.Trainer(max_epochs=3, accelerator="cpu", callbacks=list(callbacks), **options)
        trainer.fit(
            model := Recorder(), loader(Numbers(46), 4, True), loader(Numbers(9), 2), ckpt_path=checkpoint
        )
        return model

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    unbroken, (wanted,) = fit(callbacks=[saver]), steps_of(1)
    assert unbroken.seen == wanted
    assert unbroken.validated == [0, 1, 2, 3, *list(range(9)) * 3]
    saved = list(tmp_path.glob("*.ckpt"))
    assert len(saved) >= 3
    for path in saved:
        assert fit(path).seen == wanted[int(path.stem.partition("=")[2]) :], path


def test_trainer_resumes_from_each_checkpoint_with_accumulation(loader, tmp_path):
    from framework_run import hugging_face_trainer

    def train(checkpoint=None):
        trainer = hugging_face_trainer(loader(Numbers(46), 4, True), seen.append, tmp_path, accumulated=3)
        trainer.train(checkpoint)

    seen, (wanted,) = [], steps_of(1)
    train()
    assert seen == wanted
    for step in (2, 4, 10):
        seen.clear()
        train(tmp_path / f"checkpoint-{step}")
        assert seen == wanted[3 * step :]
