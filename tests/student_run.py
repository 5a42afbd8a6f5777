"""Take two steps with QueueTrainer and save the weights: MODEL OUT BATCH_SIZE ACCUMULATION."""

import sys

import torch
from transformers import AutoModelForCausalLM, TrainingArguments

from batchspool.consumer import DatasetConsumer
from batchspool.consumer.hugging_face import QueueTrainer


def train(folder, out, size, accumulation, queue="queue"):
    options = {
        "optim": "sgd",
        "max_grad_norm": 0,
        "learning_rate": 0.1,
        "save_strategy": "no",
        "use_cpu": True,
    }
    arguments = TrainingArguments(
        out, max_steps=2, gradient_accumulation_steps=int(accumulation), **options
    )
    with DatasetConsumer(queue, batch_size=int(size)) as data:
        model = AutoModelForCausalLM.from_pretrained(folder)
        options = {"beta": 0.01} if data.meta["training_type"] == "DPO" else {"hard_weight": 0.25}
        trainer = QueueTrainer(
            model, arguments, data=data, loss_options=options if "teacher" in data.meta else None
        )
        trainer.train()
        result = model.state_dict(), trainer.evaluate()["eval_loss"]
        if data.rank == 0:
            torch.save(result, f"{out}.pt")
    return result


if __name__ == "__main__":
    train(*sys.argv[1:])
    torch.distributed.destroy_process_group()  # Or gloo's threads may abort the exit.
