"""Preference pairs in every shape give the same two conversations, and TRL's loss."""

import json
import random

import pytest
import torch
import transformers
from support import provider_for, rows_of
from teachers import items_in, make_teacher

from batchspool.consumer import call_model, preference_loss
from batchspool.producers import CorpusError
from batchspool.producers.sources.chat.pairs import parse_pair


def user(text):
    return {"role": "user", "content": text}


def reply(text):
    return {"role": "assistant", "content": text}


ASK, GOOD, BAD = user("Why?"), reply("Because."), reply("No.")
BEFORE = [{"role": "system", "content": "Be brief."}, user("Hi"), reply("Hello")]
SHAREGPT = [{"from": f, "value": v} for f, v in [("human", "Hi"), ("gpt", "Hello"), ("human", "Why?")]]
TEXTS = {"chosen": "Because.", "rejected": "No."}
WHOLE = {"chosen": [*BEFORE, ASK, GOOD], "rejected": [*BEFORE, ASK, BAD]}
ALPACA = {"system": "Be brief.", "history": [["Hi", "Hello"]]}
SHAPES = {
    "TRL, explicit": {"prompt": [*BEFORE, ASK], "chosen": [GOOD], "rejected": [BAD]},
    "TRL, implicit": WHOLE,
    "TRL, both": {"prompt": [*BEFORE, ASK], **WHOLE},
    "TRL, text": {"prompt": "Why?", **TEXTS, **ALPACA},
    "UltraFeedback": {
        "prompt": "Why?",
        **WHOLE,
        "messages": WHOLE["chosen"],
        "score_chosen": 8.5,
        "prompt_id": "a",
    },
    "LLaMA-Factory, Alpaca": {"instruction": "Why?", "input": "", **TEXTS, **ALPACA},
    "LLaMA-Factory, ShareGPT": {
        "conversations": SHAREGPT,
        "system": "Be brief.",
        **{side: {"from": "gpt", "value": text} for side, text in TEXTS.items()},
    },
    "ms-swift": {"messages": WHOLE["chosen"], "rejected_response": "No."},
    "ms-swift, messages": {"messages": WHOLE["chosen"], "rejected_messages": WHOLE["rejected"]},
    "ms-swift, query": {"query": "Why?", "response": "Because.", "rejected_response": "No.", **ALPACA},
    "OpenAI": {
        "input": {"messages": [*BEFORE, ASK], "tools": []},
        "preferred_output": [GOOD],
        "non_preferred_output": [BAD],
    },
    "JSON in cells": {side: json.dumps(messages) for side, messages in WHOLE.items()},
    "an empty other column": {
        "messages": WHOLE["chosen"],
        "rejected_response": "",
        "rejected_messages": WHOLE["rejected"],
    },
    "messages and texts": {"messages": [*BEFORE, ASK], **TEXTS, "chosen_model": "a"},
}


@pytest.fixture
def pairs(tmp_path, chat_model):
    def prepare(records, **settings):
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        usual = {"tokenizer": chat_model, "block_size": 200, "val_fraction": 0}
        return provider_for("chat_dpo", corpus=tmp_path / "a.jsonl", **usual | settings)

    return prepare


def sides_in(batch, chat_model):
    """Return each item that has labels as (its text, its labelled text)."""
    decode = transformers.AutoTokenizer.from_pretrained(chat_model).decode
    items = [(batch["input_ids"][r, own], batch["labels"][r, own]) for r, own in items_in(batch)]
    return [(decode(ids), decode(labels[labels >= 0])) for ids, labels in items if labels.max() >= 0]


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_templates_text_with_labels_on_the_final_replies(pairs, chat_model, shape):
    render = transformers.AutoTokenizer.from_pretrained(chat_model).apply_chat_template
    wanted = [(render(WHOLE[side], tokenize=False), f"{TEXTS[side]}<|im_end|>") for side in WHOLE]
    assert sides_in(pairs([SHAPES[shape]]).batch("train", 0), chat_model) == wanted * 2


def test_rejected_response_replaces_all_of_a_reply_of_several_messages():
    calls = [{"role": "tool_call", "content": json.dumps({"name": name, "arguments": {}})} for name in "ab"]
    chosen, rejected = parse_pair({"messages": [ASK, GOOD, *calls], "rejected_response": "No."})
    assert len(chosen.messages[-1]["tool_calls"]) == 2
    assert [(turn.message, turn.trained) for turn in rejected.turns] == [(ASK, False), (BAD, True)]


def test_texts_that_begin_alike_take_no_template_and_columns_name_others(pairs, chat_model):
    start = "\n\nHuman: Why?\n\nAssistant:"
    provider = pairs(
        [{"good": f"{start} Because.", "bad": f"{start} Bah."}],
        columns={"chosen": "good", "rejected": "bad"},
    )
    assert sides_in(provider.batch("train", 0), chat_model)[:2] == [
        (f"<|endoftext|>{start}{end}<|im_end|>", f"{end}<|im_end|>") for end in (" Because.", " Bah.")
    ]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"prompt": "Why?", "chosen": "Because."}, "no rejected reply"),
        ({"messages": [ASK, GOOD]}, "no rejected reply"),
        ({"prompt": "Why?", "chosen": None, "rejected": "No."}, "no chosen reply.*bad_records"),
        ({"chosen": [ASK, GOOD], "rejected": [user("How?"), BAD]}, "the same prompt"),
        ({"chosen": [ASK, GOOD, ASK, GOOD], "rejected": [ASK, BAD, ASK, BAD]}, "the same prompt"),
        ({"chosen": [ASK, GOOD], "rejected": [ASK, GOOD, ASK]}, "end in a reply"),
        (
            {"messages": [user("How?")], "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
            "not the start of both",
        ),
        ({"messages": [ASK, GOOD], "chosen": "Yes.", "rejected": "No."}, "ends in a reply already"),
        (TEXTS, "no prompt"),
        ({"prompt": None, "chosen": "It is 4", "rejected": "It is 5"}, "`prompt` is empty.*bad_records"),
        ({"prompt": "Why?", **TEXTS, "margin": 2}, "`margin`, which would not reach the model"),
        ({"prompt": "Why?", **TEXTS, "images": ["a.png"]}, "only text"),
    ],
)
def test_record_that_is_no_pair_is_refused_with_its_line(pairs, record, cause):
    with pytest.raises(CorpusError, match=f"line 2: .*{cause}"):
        pairs([WHOLE, record])


@pytest.mark.parametrize("packing", ["best_fit", "none"])
def test_pairs_stay_whole_and_in_order_in_every_row_and_split(pairs, chat_model, as_if_large, packing):
    rng = random.Random(0)
    records = [
        {"prompt": f"Q{n}", **{side: f"{side} {n}" + " so" * rng.randrange(60) for side in TEXTS}}
        for n in range(60)
    ]
    same, late = {"prompt": "Q", "chosen": "a", "rejected": "a"}, {"prompt": "Q " * 80, **TEXTS}
    provider = pairs(
        [*records, same, late], block_size=110, val_fraction=0.2, packing=packing, batch_size=1
    )
    report, seen = provider.own_meta["preparation"], []
    assert (report["kept"], report["same_replies"], report["too_long"]) == (60, 1, 1)
    assert report["truncated"]
    for split, count in provider.own_meta["rows_per_epoch"].items():
        rows = {k: v[:count] for k, v in rows_of(provider, count, split).items()}
        said = [tuple(text.replace("<", " ").split()[:2]) for _, text in sides_in(rows, chat_model)]
        assert said[1::2] == [("rejected", n) for side, n in said[::2] if side == "chosen"]
        assert rows["pairs"].sum() == len(said) / 2
        seen += [int(n) for _, n in said[::2]]
    assert sorted(seen) == list(range(60))


def test_loss_and_gradient_equal_trls_on_the_same_tokens(tmp_path, chat_model):
    import datasets
    import trl

    folders = [
        make_teacher("llama", chat_model, tmp_path / str(seed), padding=5, seed=seed) for seed in range(2)
    ]
    model, reference = map(transformers.AutoModelForCausalLM.from_pretrained, folders)
    settings = {"corpus": "example_preferences", "tokenizer": chat_model, "block_size": 400}
    batch = provider_for("chat_dpo", **settings, teacher={"model": folders[1]}).batch("train", 0)
    sides = []
    for row, item in items_in(batch):
        if (is_reply := batch["labels"][row, item] >= 0).any():
            ids = batch["input_ids"][row, item]
            sides.append((ids[: is_reply.nonzero()[0]].tolist(), ids[is_reply].tolist()))
    examples = [
        {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}
        for (prompt, chosen), (_, rejected) in zip(sides[::2], sides[1::2], strict=True)
    ]
    assert len(examples) == batch["pairs"].sum() > 2
    trainer = trl.DPOTrainer(
        model,
        reference,
        trl.DPOConfig(
            str(tmp_path), beta=0.02, use_cpu=True, bf16=False, gradient_checkpointing=False, report_to=[]
        ),
        train_dataset=datasets.Dataset.from_list([{"prompt": "a", "chosen": " b", "rejected": " c"}]),
        processing_class=transformers.AutoTokenizer.from_pretrained(chat_model),
    )
    theirs = trainer.compute_loss(model, trainer.data_collator(examples))
    ours = preference_loss(call_model(model, batch, loss=False).logits, batch, beta=0.02)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(loss, list(model.parameters())) for loss in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-5, rtol=1e-3)
