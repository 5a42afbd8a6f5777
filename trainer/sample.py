"""Generate text from a checkpoint."""

from dataclasses import replace
from pathlib import Path

import torch

from ..consumer import TextCodec
from .checkpoints import find_checkpoint, load_checkpoint
from .settings import check_settings
from .tasks import Sampling, build_task

__all__ = ["Sampling", "sample"]


def sample(place: Path, sampling: Sampling) -> str:
    """Return a sample from the checkpoint at `place`, or from the newest one under it."""
    checkpoint = load_checkpoint(find_checkpoint(place))
    task = build_task(checkpoint["meta"], check_settings(checkpoint["settings"]))
    task.load_state_dict(checkpoint["model"])
    task.to("cuda" if torch.cuda.is_available() else "cpu").eval()
    usual_blank = "<FILL>" if "fim_tokens" in checkpoint["meta"] else "_"
    sampling = replace(sampling, blank=sampling.blank or usual_blank)
    with torch.no_grad():
        rng = torch.Generator().manual_seed(sampling.seed)
        return task.write(TextCodec(checkpoint["meta"]), sampling, rng)
