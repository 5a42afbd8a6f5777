"""Accelerate, on one process or under `accelerate launch` or torchrun. Run it again and it resumes.

batchspool produce causal_lm &
python examples/train_accelerate.py 100
"""

import sys
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from torch import nn

from batchspool.consumer import DatasetConsumer

ACCUMULATED = 2
steps, checkpoints = int(sys.argv[1]), Path("out/accelerate")
accelerator = Accelerator(cpu=not torch.cuda.is_available(), gradient_accumulation_steps=ACCUMULATED)

# The consumer gives each rank its own batches, so it goes into no DataLoader.
with DatasetConsumer("queue", device=accelerator.device) as data:
    model = nn.Sequential(nn.Embedding(data.meta["vocab_size"], 32), nn.Linear(32, data.meta["vocab_size"]))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.01))
    accelerator.register_for_checkpointing(data)
    if done := max((int(folder.name) for folder in checkpoints.glob("*")), default=0):
        accelerator.load_state(checkpoints / str(done))

    for step in range(done + 1, steps + 1):
        for batch in islice(data, ACCUMULATED):
            with accelerator.accumulate(model):
                loss = nn.functional.cross_entropy(model(batch["x"]).flatten(0, 1), batch["y"].flatten())
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
        if step % 50 == 0 or step == steps:
            accelerator.print(f"step {step}: loss {loss.item():.3f}")
            accelerator.save_state(checkpoints / str(step))

accelerator.end_training()
