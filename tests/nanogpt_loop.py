"""Fetch, evaluate and save in nanoGPT's order, once the manual's diff is applied. Argument: STOP_AT."""

import json
import os
import sys

import torch

device, batch_size, block_size, eval_iters, accumulation = "cpu", 2, 8, 3, 2
rank, trained = int(os.environ["RANK"]), []
iter_num = 0
optimizer = torch.optim.SGD([logits := torch.zeros(256, requires_grad=True)])
if os.path.exists("resume.pt"):
    checkpoint = torch.load("resume.pt")
    iter_num = checkpoint["iter_num"]
    optimizer.load_state_dict(checkpoint["optimizer"])


def loss_of(Y):
    return torch.nn.functional.cross_entropy(logits.expand(Y.numel(), -1), Y.flatten(), ignore_index=-1)


def estimate_loss():
    for split in ("train", "val"):
        for k in range(eval_iters):
            X, Y = get_batch(split)
            print(split, k, X.shape, loss_of(Y))


X, Y = get_batch("train")
while True:
    if rank == 0:
        estimate_loss()
        saved = {
            "optimizer": optimizer.state_dict(),
            "iter_num": iter_num,
        }
        torch.save(saved, "last.pt")
    if iter_num == int(sys.argv[1]):
        break
    for _ in range(accumulation):
        trained.append(X.tolist())
        loss = loss_of(Y)
        X, Y = get_batch("train")
        loss.backward()
    iter_num += 1
with open(f"{rank}.jsonl", "a") as file:
    file.writelines(f"{json.dumps(rows)}\n" for rows in trained)
