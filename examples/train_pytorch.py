"""Plain PyTorch, on one process or under torchrun. Run it again and it resumes.

batchspool produce causal_lm &
python examples/train_pytorch.py 100
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

from batchspool.consumer import DatasetConsumer

steps, checkpoint = int(sys.argv[1]), Path("out/pytorch.pt")
checkpoint.parent.mkdir(exist_ok=True)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")

with DatasetConsumer("queue") as data:
    model = nn.Sequential(nn.Embedding(data.meta["vocab_size"], 32), nn.Linear(32, data.meta["vocab_size"]))
    optimizer, step = torch.optim.AdamW(model.parameters(), lr=0.01), 0
    parts = {"model": model, "optimizer": optimizer, "data": data}
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        step = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])
    replica = nn.parallel.DistributedDataParallel(model) if data.world_size > 1 else model

    while step < steps:
        batch = data.get_batch("train")
        loss = nn.functional.cross_entropy(replica(batch["x"]).flatten(0, 1), batch["y"].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if data.rank == 0 and (step % 50 == 0 or step == steps):
            print(f"step {step}: loss {loss.item():.3f}")
            draft = checkpoint.with_suffix(".draft")
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, draft)
            draft.replace(checkpoint)

if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
