"""LoRA on any stream of chats. With a teacher it distils, or for preference pairs it is DPO.

batchspool produce chat_dpo &
python examples/train_lora.py 20
"""

import sys
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, TrainingArguments

from batchspool.consumer import DatasetConsumer
from batchspool.consumer.hugging_face import QueueTrainer

out = Path("out/lora")
arguments = TrainingArguments(
    str(out), max_steps=int(sys.argv[1]), learning_rate=1e-4, use_cpu=not torch.cuda.is_available()
)

with DatasetConsumer("queue", device=arguments.device) as data:
    base = AutoModelForCausalLM.from_pretrained(data.meta["tokenizer_name"], dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear"))
    trainer = QueueTrainer(model, arguments, data=data)
    trainer.train(resume_from_checkpoint=any(out.glob("checkpoint-*")))
    trainer.save_model()
    print(trainer.evaluate())
