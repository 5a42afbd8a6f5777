"""Hugging Face's Trainer, on one process or under torchrun. Run it again and it resumes.

batchspool produce causal_lm &
python examples/train_hugging_face.py 100
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, TrainingArguments

from batchspool.consumer import DatasetConsumer
from batchspool.consumer.hugging_face import QueueTrainer

out = Path("out/hugging_face")
arguments = TrainingArguments(
    str(out),
    max_steps=int(sys.argv[1]),
    gradient_accumulation_steps=2,
    learning_rate=0.01,
    save_steps=50,
    eval_strategy="steps",
    eval_steps=50,
    use_cpu=not torch.cuda.is_available(),
)

with DatasetConsumer("queue", device=arguments.device) as data:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=data.meta["vocab_size"], **sizes))
    trainer = QueueTrainer(model, arguments, data=data)
    trainer.train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
    print(trainer.evaluate())
