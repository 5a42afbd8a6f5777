"""Run an example, and write down the token ids that each rank's model is trained on."""

import json
import os
import runpy
import sys

import torch


def record(module, arguments):
    if isinstance(module, torch.nn.Embedding) and torch.is_grad_enabled():
        with open(f"rank{os.environ.get('RANK', '0')}.jsonl", "a") as file:
            print(json.dumps(arguments[0].tolist()), file=file)


if __name__ == "__main__":
    torch.nn.modules.module.register_module_forward_pre_hook(record)
    del sys.argv[0]
    runpy.run_path(sys.argv[0], run_name="__main__")
