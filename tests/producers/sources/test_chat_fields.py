"""A field of a chat is honoured, or is plainly metadata, or is refused. chat_cases/ is model-written."""

import json
import logging
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl_reference
from chats import END, chat
from small_tokenizers import CHATML
from support import TESTS, provider_for

from batchspool.consumer import TextCodec
from batchspool.producers import BatchspoolError

CASES = TESTS / "chat_cases"
CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'


def case(name):
    return list(map(json.loads, (CASES / f"{name}.jsonl").read_text().splitlines()))


def template(name):
    return {"chat_template": CASES / f"{name}.jinja"} if name else {}


@pytest.mark.parametrize(
    ("name", "jinja", "printed", "labelled"),
    [
        ("template_arguments", "mode", "mode quick", ["Hi."]),
        ("trailing_user", "last_reasoning", "", ["<think>Count up twice.</think>Four."]),
        ("twice_encoded_arguments", "tools", "", [CALL]),
        ("bare_tools", "tools", 'tool tide {"type": "object"', [CALL]),
        ("no_call_ids", "needs_ids", "", [CALL]),
        ("typed_parts", "", "Hello.", ["Hi."]),
        ("turn_pairs", "", "user\nHello.", ["Hi."]),
        ("content_blocks", "tools", "tool\n4 m<", [CALL, "4 m."]),
        ("call_roles", "tools", "tool\n4 m<", [CALL, "4 m."]),
    ],
)
def test_case_is_read_right(seen, name, jinja, printed, labelled):
    text, replies = seen(CASES / f"{name}.jsonl", **template(jinja))
    assert printed in text
    assert replies == [reply + END for reply in labelled]


@pytest.mark.parametrize(
    ("name", "jinja", "message"),
    [
        ("bad_answers", "", 'line 1: it has `label`.*columns.label = "label"'),
        ("preference_pair", "", "preference pair.*chat_dpo"),
        ("extra_fields", "", r'line 2: the record has `prompt`.*columns.ignore = \["prompt"\]'),
        ("list_output", "", "a list of texts stands where one is expected"),
        ("inline_reasoning", "strips_think", "does not print the last reply's reasoning.*allow_unprinted"),
        (
            "foreign_tokens",
            "foreign_tokens",
            r"ends a reply with '<\|stop_here\|>', which is no special token",
        ),
        ("null_reply", "", 'line 2: .* has no `content`.*bad_records = "skip"'),
    ],
)
def test_case_is_refused_with_the_way_on(prepared, name, jinja, message):
    with pytest.raises(BatchspoolError, match=message):
        prepared(CASES / f"{name}.jsonl", **template(jinja))


@pytest.mark.parametrize(
    ("name", "settings", "counts"),
    [
        ("bad_answers", {"columns": {"label": "label"}}, {"marked_bad": 2, "kept": 2}),
        ("null_reply", {"bad_records": "skip"}, {"skipped": 1, "kept": 3}),
        ("token_in_arguments", template("tools"), {"typed_control_tokens": 1}),
        ("inline_reasoning", template("strips_think") | {"allow_unprinted": True}, {"partly_printed": 1}),
    ],
)
def test_case_is_counted(prepared, name, settings, counts):
    report = prepared([*case(name), chat("Q", "A") | {"label": True}], **settings).own_meta["preparation"]
    assert {key: report[key] for key in counts} == counts


@pytest.mark.parametrize("record", case("mask_flags"))
def test_every_trainers_flag_for_no_loss_is_honoured(seen, record):
    text, replies = seen(record)
    assert "Five." in text
    assert [reply.strip() for reply in replies] == [f"Four.{END}"]


@pytest.mark.parametrize("seed", range(5))
def test_any_parts_of_a_reply_can_be_masked(seen, seed):
    rng = random.Random(seed)
    parts = [(f" w{n}", rng.random() < 0.5 or n == seed) for n in range(8)]
    content = [{"type": "text", "text": text, "train": on} for text, on in parts]
    ranges = [
        {"begin_offset": 3 * n, "end_offset": 3 * n + 2, "train": True} for n in range(8) if parts[n][1]
    ]
    detailed = chat("Q", "".join(text for text, _ in parts))
    detailed["messages"][1]["train_detail"] = ranges
    wanted = "".join(text for text, on in parts if on) + END * parts[-1][1]
    for record in (chat("Q", content), detailed):
        assert "".join(seen(record)[1]).strip() == wanted.strip()


def reply_with(**fields):
    return {"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", **fields}]}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (reply_with(loss_scale=0.5), "`loss_scale` must be 0 or 1, not 0.5"),
        (chat("Q", "A") | {"weight": 2}, "`weight` must be 0 or 1"),
        (reply_with(is_correct=False), "a message has `is_correct`"),
        (reply_with(prefix=True), "a message has `prefix`"),
        (reply_with(eot=False), "a message has `eot`"),
        (chat("Q", [{"type": "text", "text": "A", "hidden": True}]), "a content part has `hidden`"),
        (chat([{"type": "text", "text": "Q", "train": True}], "A"), "only replies are trained on"),
        (chat("Q", "A") | {"rejected_response": "B"}, "preference pair"),
        (chat("Q", "A") | {"response": "B"}, "the record has `response`"),
        (chat("Q", "A") | {"input_ids": [1], "labels": [1]}, "`input_ids`, `labels`"),
        (chat("Q", "A") | {"label": "negative"}, "the record has `label`"),
        (chat("Q", "A") | {"source": "A passage.\nIn two lines."}, "the record has `source`"),
        (chat("Q", "A") | {"source": "The cat sat."}, "the record has `source`"),
        (chat("Q", "A") | {"target_language": "fr", "img_url": "a"}, "`target_language`, `img_url`"),
        ({"ask": "Q", "reply": "A", "note": None}, "no known shape"),
        (chat("Q", "A") | {"chat_template_kwargs": {"persona": "Pirate"}}, "does not print the argument"),
        ({"messages": [{"role": "system", "content": "S"}], "system": "T"}, "the record has `system`"),
        ({"problem": "Q", "solution": "Add.", "answer": "4"}, "the record has `solution`"),
        ({"segments": [{"label": True, "text": "A"}]}, "no known shape"),
    ],
)
def test_field_that_is_not_honoured_is_refused_and_never_skipped(prepared, record, message):
    with pytest.raises(BatchspoolError, match=message):
        prepared([chat("R", "B"), record], bad_records="skip")


def test_other_names_are_read_and_columns_maps_or_ignores_the_rest(seen):
    def turns(record, **settings):
        return re.findall(r"<\|im_start\|>(\w)\w+\n(.*?)<\|im_end", seen(record, **settings)[0], re.DOTALL)

    hello = [("u", "Hello?"), ("a", "Hi.")]
    assert list(map(turns, case("other_columns"))) == [
        [("u", "Two and two?"), ("a", "Four.")],
        [("s", "Be brief."), *hello],
        hello,
        hello,
    ]
    french, translation, sql, reasoned = case("extra_fields")
    assert turns(french)[0] == ("s", "Reply in French.")
    assert turns(translation, columns={"input": "prompt"})[0] == ("u", "Translate.\n\nred boat")
    assert turns(sql, columns={"system": "instruction"})[:2] == [
        ("s", "Write SQL."),
        ("u", "How many boats?"),
    ]
    assert turns(reasoned, columns={"ignore": "reasoning"})[1] == ("a", "Four.")
    with_reasoning = turns(reasoned, columns={"reasoning": "reasoning"}, **template("last_reasoning"))
    assert with_reasoning[1] == ("a", "<think>Count up twice.</think>Four.")
    for record in (sql, reasoned):
        with pytest.raises(BatchspoolError, match="would not reach the model"):
            turns(record)
    said = [{"who": "human", "said": "Hello?"}, {"who": "bot", "said": "Hi."}]
    assert turns({"talk": said}, columns={"messages": "talk", "role": "who", "content": "said"}) == hello
    assert turns({"q": "Hello?", "a": "Hi."}, columns={"prompt": "q", "completion": "a"}) == hello
    better = {"columns": {"completion": "chosen", "ignore": ["rejected"]}}
    assert turns(case("preference_pair")[0], **better)[-1] == ("a", "Bowline.")
    whole = chat("Hello?", "Hi.")["messages"]
    assert turns({"prompt": "Hello?", "chosen": whole, "rejected": whole}, **better) == hello
    with pytest.raises(BatchspoolError, match="'question' is no field of a chat"):
        turns(sql, columns={"question": "prompt"})


def test_ignoring_a_field_of_the_record_leaves_those_of_its_messages_alone(seen):
    (record,) = case("content_blocks")
    record["messages"][-1]["weight"] = 0
    record |= {"input": "Notes", "name": "Mine", "weight": 0.7}
    ignored = ["input", "name", "weight"]
    assert seen(record, **template("tools"), columns={"ignore": ignored})[1] == [CALL + END]
    assert len(seen(record, **template("tools"), columns={"ignore": [*ignored, "messages.weight"]})[1]) == 2


def test_completion_that_is_the_whole_conversation_says_nothing_twice(seen):
    whole = chat(*"QARB")
    better = {"columns": {"completion": "chosen", "ignore": ["rejected"]}}
    pair = {"chosen": whole["messages"], "rejected": "No"}
    assert seen(pair, **better) == seen(whole)
    assert seen(pair | {"prompt": "R"}, **better) == (seen(whole)[0], [f"B{END}"])


def test_later_turns_stay_if_the_reply_is_printed_whole_and_tools_on_a_message_are_refused(seen):
    qwen = {"chat_template": trl_reference.FOLDER / "qwen3.jinja"}
    text, replies = seen(chat("Q", "A", "Thanks"), **qwen)
    assert ("Thanks" in text, replies) == (True, [f"A{END}"])
    with pytest.raises(BatchspoolError, match=r'columns.ignore = \["messages.tools"\]'):
        seen(reply_with(tools=[{"name": "f"}]), **qwen)


def test_odd_records_can_be_skipped_in_parquet_as_in_json(prepared, tmp_path):
    pq.write_table(pa.table({"prompt": ["Q", "R"], "completion": ["A", None]}), tmp_path / "a.parquet")
    assert prepared(tmp_path / "a.parquet", bad_records="skip").own_meta["preparation"]["skipped"] == 1
    endless = reply_with(train_detail=[{"begin_offset": 0, "end_offset": float("inf"), "train": True}])
    no_calls = {"messages": [*chat("Q", "A")["messages"], {"role": "tool_call", "content": "[]"}]}
    assert prepared([endless, no_calls], bad_records="skip").own_meta["preparation"]["skipped"] == 1


def test_report_names_metadata_bad_lines_and_a_split_smaller_than_a_batch(prepared, tmp_path, caplog):
    records = [
        chat("Q", "A") | {"prompt": "Q", "prompt_id": "a1", "score": 0.5, "notes": ""},
        {"instruction": "R", "output": "B", "text": "### Task: R ### Answer: B", "source": "mine"},
        reply_with(turnIdentifier=7, content="C"),
    ]
    (tmp_path / "a.jsonl").write_text("\n".join([*map(json.dumps, records), '{"cut": ']))
    with caplog.at_level(logging.INFO, "batchspool"):
        report = prepared(tmp_path / "a.jsonl", bad_records="skip").own_meta["preparation"]
    assert report["metadata_fields"] == ["prompt_id", "score", "source", "turnIdentifier"]
    assert (report["kept"], report["skipped"], report["fewer_rows_than_a_batch"]) == (4, 1, ["val"])
    for line in (
        "not trained on: prompt_id, score",
        "line 4: not valid JSON",
        "val has fewer rows than a batch",
    ):
        assert line in caplog.text


def test_field_of_a_message_that_the_template_reads_is_honoured(seen, tmp_path):
    (tmp_path / "a.jinja").write_text(
        CHATML.replace("{{ message.content }}", "{{ message.plan }}{{ message.content }}")
    )
    assert seen(reply_with(plan="First. "), chat_template=tmp_path / "a.jinja")[1] == [f"First. A{END}"]


def test_template_arguments_come_from_the_config_unless_a_record_has_its_own(seen):
    quick = template("mode") | {"template_arguments": {"enable_thinking": False}}
    assert seen(chat("Q", "A"), **template("mode"))[0].startswith("mode slow")
    assert seen(chat("Q", "A"), **quick)[0].startswith("mode quick")
    own = chat("Q", "A") | {"chat_template_kwargs": '{"enable_thinking": true}'}
    assert seen(own, **quick)[0].startswith("mode slow")
    with pytest.raises(BatchspoolError, match="Did you mean 'enable_thinking'"):
        seen(chat("Q", "A"), **template("mode"), template_arguments={"enable_thinkng": False})


def test_empty_thinking_block_is_a_header_when_thinking_is_off(seen):
    qwen = {"chat_template": trl_reference.FOLDER / "qwen3.jinja"}
    assert seen(chat("Q", "A"), **qwen)[1] == [f"<think>\n\n</think>\n\nA{END}"]
    assert seen(chat("Q", "A") | {"chat_template_kwargs": {"enable_thinking": False}}, **qwen)[1] == [
        f"A{END}"
    ]


def test_reasoning_of_earlier_replies_is_counted_when_a_template_drops_it(prepared):
    record = chat("Q", "<think>Hm.</think>A", "R", "<think>So.</think>B")
    report = prepared([record], chat_template=trl_reference.FOLDER / "qwen3.jinja").own_meta["preparation"]
    assert (report["earlier_reasoning"], report["partly_printed"]) == (1, 0)


def test_parallel_calls_get_ids_of_nine_characters_that_match_their_results(seen, tmp_path):
    (tmp_path / "a.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.tool_call_id }}{{ m.content }}"
        "{% for c in m.tool_calls %}{{ raise_exception('nine') if c.id|length != 9 }}"
        "{{ c.id }}{{ c.function|tojson }}{% endfor %}<|im_end|>{% endfor %}"
    )
    said = [("user", "Q"), *(("tool_call", json.dumps({"name": f, "id": f"call_{f}"})) for f in "fg")]
    messages = [{"role": role, "content": content} for role, content in said]
    messages += [{"role": "tool", "tool_call_id": f"call_{f}", "content": f" of {f}"} for f in "gf"]
    record = {"messages": [*messages, {"role": "assistant", "content": "A"}]}
    text, (calls, _) = seen(record, chat_template=tmp_path / "a.jinja")
    ids = re.findall(r'([a-z0-9]{9})\{"name": "(\w)"', calls)
    assert len({own for own, _ in ids}) == 2
    assert all(f"{own} of {name}" in text for own, name in ids)
    assert seen(record, chat_template=tmp_path / "a.jinja", block_size=500)[0] == text


def test_base_model_learns_the_completion_and_the_end_token(tmp_path, tokenizers):
    (tmp_path / "val.jsonl").write_text('{"prompt": "v", "completion": "w"}')
    corpora = {"corpus": CASES / "base_model.jsonl", "val_corpus": tmp_path / "val.jsonl"}
    provider = provider_for(
        "chat_sft", **corpora, tokenizer=tokenizers["byte_level"], packing="none", block_size=20
    )
    batch, codec = provider.batch("train", 0), TextCodec(provider.own_meta)
    ids, labels = batch["input_ids"][0][batch["attention_mask"][0] == 1], batch["labels"][0]
    assert codec.decode(ids.tolist()) == "The sky is blue.<|endoftext|>"
    assert codec.decode(labels[labels != -100].tolist()) == " blue.<|endoftext|>"
