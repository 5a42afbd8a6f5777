"""Tiny random teachers of several architectures, sharp enough that a wrong context shows."""

import shutil
import time
from itertools import pairwise

import torch
import transformers
from corpora import json_lines, texts

from batchspool.producers.serving import publishing
from batchspool.producers.teacher.targets import Teacher

_LLAMA = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_LLAMA |= {"num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}
_LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "short_factor": [1.0] * 4,
    "long_factor": [9.0] * 4,
}
ARCHITECTURES = {
    "llama": _LLAMA,
    "gemma2": _LLAMA | {"head_dim": 8, "final_logit_softcapping": 2.0, "sliding_window": 6},
    "cohere": _LLAMA | {"logit_scale": 0.5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
    "phi3": _LLAMA | {"original_max_position_embeddings": 30, "rope_parameters": _LONG_ROPE},
    "opt": {
        "hidden_size": 16,
        "word_embed_proj_dim": 16,
        "ffn_dim": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    },
    "mixtral": _LLAMA | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 3.0},
    "bert": _LLAMA,
    "mobilebert": _LLAMA | {"embedding_size": 8, "intra_bottleneck_size": 8},
}
MASKED = ("bert", "mobilebert")


def make_teacher(kind, tokenizer, folder, padding=0, seed=0):
    """Save a model beside a copy of the tokenizer in the folder `tokenizer`."""
    shutil.copytree(tokenizer, folder, ignore=shutil.ignore_patterns("*.safetensors", "config.json"))
    size = len(transformers.AutoTokenizer.from_pretrained(tokenizer)) + padding
    config = transformers.AutoConfig.for_model(
        kind, vocab_size=size, initializer_range=0.4, **ARCHITECTURES[kind]
    )
    torch.manual_seed(seed)
    loader_of(kind).from_config(config).save_pretrained(folder)
    return folder


def loader_of(kind):
    return transformers.AutoModelForMaskedLM if kind in MASKED else transformers.AutoModelForCausalLM


def write_chats(path, count=40):
    words = iter(texts(4 * count))
    roles = ["user", "assistant"] * 2
    chats = [
        [{"role": r, "content": next(words)[: 5 + n % 23]} for r in roles[: 2 + n % 2 * 2]]
        for n in range(count)
    ]
    path.write_bytes(json_lines(chats, "messages"))
    return path


def items_in(batch):
    """Yield the row and the slice of each item, padding included if it is packed."""
    width = batch.get("input_ids", batch.get("x")).shape[1]
    for row in range(len(next(iter(batch.values())))):
        if "position_ids" in batch:
            starts = [*(batch["position_ids"][row] == 0).nonzero()[:, 0].tolist(), width]
            yield from ((row, slice(a, b)) for a, b in pairwise(starts))
        elif "attention_mask" in batch:
            yield row, slice(0, int(batch["attention_mask"][row].sum()))
        else:
            yield row, slice(0, int(batch["length"][row]) if "length" in batch else width)


@torch.no_grad()
def called_directly(model, batch, pick=lambda output: output.logits):
    """Return the model's outputs for each item alone, in the places of the batch."""
    ids, found = batch.get("input_ids", batch.get("x")), None
    for row, item in items_in(batch):
        own = pick(model(input_ids=ids[row, item][None], output_hidden_states=True))[0]
        found = own.new_zeros(*ids.shape, *own.shape[1:]) if found is None else found
        found[row, item] = own
    return found


def targets_of(batch):
    """Return the token that each position's output is scored on."""
    return (
        batch["y"] if "y" in batch else torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    )


def slowed(seconds, notes, setter=setattr):
    """Make the teacher take so long for each row, and note the rows."""
    fill = Teacher.fill

    def slowly(self, out, rows, labels, request):
        with notes.open("a") as file:
            print(request.split, request.first_row, request.rows, file=file)
        time.sleep(seconds * request.rows)
        fill(self, out, rows, labels, request)

    setter(Teacher, "fill", slowly)


def hasty(seconds, notes):
    """The same, in a worker that would overtake any other stream's claim after 0.3 s."""
    publishing.OVERDUE_S, publishing.OVERDUE_BUILDS = 0.3, 0
    slowed(seconds, notes)
