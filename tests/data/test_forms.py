"""Conversations as people publish them."""

import csv
import json
import re
from collections import Counter
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from lilm_lightning.data import LilmDataModule, Source
from lilm_lightning.data.batches.holdout import HoldOut
from lilm_lightning.data.tokens.bpe import train_bpe
from lilm_lightning.data.tokens.corpus import DOCUMENT, OFFSET, SIZE, TOKENS
from lilm_lightning.data.tokens.preparation import holds_conversations, prepare_corpus
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from tests.chats import TOOL, encoded, scored_texts, turns, with_template
from tests.release.families import tokenizer_of
from tests.styles import STYLES

FORMATS = ["jsonl", "json", "csv", "repr.csv", "parquet", "arrow"]
PAIRS = [("Add, please\n\n2 and 2", ' It is "4".\n'), ("你好", "{{name}}")]


def table(extension, rows, stem="a"):
    path = Path(f"{stem}.{extension}")
    names = list(dict.fromkeys(name for row in rows if isinstance(row, dict) for name in row))
    if extension in ("parquet", "arrow"):
        columns = pyarrow.table({name: [row.get(name) for row in rows] for name in names})
        is_parquet = extension == "parquet"
        (pyarrow.parquet.write_table if is_parquet else pyarrow.feather.write_feather)(
            columns, path
        )
    elif extension.endswith("csv"):
        spell = json.dumps if extension == "csv" else repr
        cells = [{k: spell(v) if isinstance(v, list) else v for k, v in r.items()} for r in rows]
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            writer.writerows(cells)
    elif extension == "json":
        path.write_text(json.dumps(rows, indent=1))
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def prepared(path, tokenizer=None, **options):
    return prepare_corpus("a", Source(path, **options), "train", tokenizer or with_template())


def content(corpus):
    everything = 0, len(corpus.stream)
    return corpus.stream.read(*everything), corpus.stream.loss_mask(*everything)


def answers(corpus):
    texts = scored_texts(corpus.tokenizer, *content(corpus))
    return [text.removesuffix("<|im_end|>") for text in texts]


def shared(*pairs):
    return [{"from": role, "value": value} for role, value in pairs]


def in_parts(messages):
    def parts(text):
        return [{"type": "text", "text": text[:1]}, {"type": "text", "text": text[1:]}]

    return [message | {"content": parts(message["content"])} for message in messages]


def alpaca(question, answer, keys=("instruction", "input", "output")):
    instruction, _, given = question.partition("\n\n")
    return dict(zip(keys, (instruction, given, answer), strict=True))


FORMS = {
    "messages": lambda q, a: {"messages": turns(q, a), "prompt": q, "id": 7},
    "parts": lambda q, a: {"messages": in_parts(turns(q, a))},
    "sharegpt": lambda q, a: {"conversations": shared(("human", q), ("gpt", a))},
    "exchanges": lambda q, a: {"conversation": [{"input": q, "output": a}]},
    "alpaca": alpaca,
    "dolly": partial(alpaca, keys=("Instruction", "context", "response")),
    "prompt": lambda q, a: {"prompt": q, "completion": a},
    "listed": lambda q, a: {"prompt": turns(q), "completion": turns(q, a)[1:]},
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_every_format_gives_the_same_tokens(form):
    tokenizer = with_template()
    expected = [i for pair in PAIRS for i in (256, *encoded(tokenizer, turns(*pair))[0])]
    hashes = next(prepared(table("jsonl", [{"messages": turns(*p)} for p in PAIRS], "b")).indexes())
    for extension in FORMATS:
        path = table(extension, [FORMS[form](*pair) for pair in PAIRS])
        assert holds_conversations(Source(path), "train")
        corpus = prepared(path, tokenizer)
        assert content(corpus)[0].tolist() == expected
        assert answers(corpus) == [answer for _, answer in PAIRS]
        assert next(corpus.indexes()).tolist() == hashes.tolist()
        assert corpus.is_conversations and corpus.is_templated and not corpus.is_text


@pytest.mark.parametrize("extension", FORMATS)
def test_tools_are_the_same_in_each_form_and_gain_no_nulls(extension):
    other = {"name": "time", "parameters": {"type": "object", "properties": {"zone": {"x": 1}}}}
    cases = [(TOOL, {"city": "Oslo"}), (other, {"zone": 1})]

    def openai(tool, arguments, spell):
        call = {"id": "c", "function": {"name": tool["name"], "arguments": spell(arguments)}}
        messages = [
            *turns("Q", system="S"),
            {"role": "assistant", "content": None, "tool_calls": [call]},
            {"role": "tool", "content": "R", "tool_call_id": "c"},
            {"role": "assistant", "content": "A"},
        ]
        return {"messages": messages, "tools": [{"type": "function", "function": tool}]}

    def sharegpt(tool, arguments):
        call = json.dumps({"name": tool["name"], "arguments": arguments})
        said = shared(("human", "Q"), ("function_call", call), ("observation", "R"), ("gpt", "A"))
        return {"conversations": said, "system": "S", "tools": json.dumps([tool])}

    expected = prepared(table("jsonl", [openai(*case, json.dumps) for case in cases], "b"))
    assert (
        answers(expected)[2]
        == '<tool_call>\n{"name": "time", "arguments": {"zone": 1}}\n</tool_call>'
    )
    for make in sharegpt, partial(openai, spell=dict), partial(openai, spell=json.dumps):
        path = table(extension, [make(*case) for case in cases])
        assert prepared(path).fingerprint == expected.fingerprint


def test_text_and_several_calls_make_one_turn_in_each_form():
    calls = [{"name": "weather", "arguments": {"city": city}} for city in "AB"]
    answer = {"role": "assistant", "content": "So", "reasoning_content": "hm", "tool_calls": calls}
    openai = [*turns("Q"), answer, {"role": "tool", "content": "R"}]
    said = [("human", "Q"), ("gpt", "<think>\nhm\n</think>\n\nSo")]
    sharegpt = shared(
        *said, *(("function_call", json.dumps(c)) for c in calls), ("observation", "R")
    )
    parts = [{"type": "thinking", "thinking": "hm"}, {"type": "text", "text": "So"}]
    parts += [{"type": "tool_use", "name": "weather", "input": call["arguments"]} for call in calls]
    anthropic = turns("Q", parts, [{"type": "tool_result", "content": "R"}])
    corpora = [
        prepared(table("jsonl", [{"messages": one}])) for one in (openai, sharegpt, anthropic)
    ]
    assert len({corpus.fingerprint for corpus in corpora}) == 1
    assert [text.count("<tool_call>") for text in answers(corpora[0])] == [2]


@pytest.mark.parametrize("extension", FORMATS)
def test_history_system_and_weights(extension):
    messages = turns("a", "b", "c", "d", system="s")
    whole = prepared(table("jsonl", [{"messages": messages}], "b"))
    row = {"instruction": "c", "output": "d", "system": "s", "history": [["a", "b"]]}
    assert prepared(table(extension, [row])).fingerprint == whole.fingerprint
    last = prepared(table(extension, [{"prompt": messages[:4], "completion": messages[4:]}]))
    assert answers(whole) == ["b", "d"] and answers(last) == ["d"]
    messages[2]["weight"] = 0
    assert prepared(table(extension, [{"messages": messages}])).fingerprint == last.fingerprint


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (turns("q", "42"), {}),
        ({"messages": {"role": ["user", "assistant"], "content": ["q", "42"]}}, {}),
        ({"messages": [json.dumps(turn) for turn in turns("q", "42")]}, {}),
        ({"messages": repr(turns("q", "42")).replace("}, {", "}\n {")}, {"column": "messages"}),
        ({"messages": turns("q", "42"), "tools": None, "system": "", "images": []}, {}),
        ({"messages": [turn | {"weight": "1"} for turn in turns("q", "42")]}, {}),
        ({"instruction": "q", "input": None, "output": 42}, {}),
        ({"text": "x", "instruction": "q", "output": "42"}, {"form": "alpaca"}),
        ({"text": "x", "messages": turns("q", "42")}, {"column": "messages"}),
        ({"question": "q", "answer": "42"}, {"form": "prompt-completion"}),
        ({"prompt": "q", "chosen": "42"}, {"form": "prompt-completion", "column": "chosen"}),
        ({"prompt": "q", "chosen": turns("q", "42")}, {"column": "chosen"}),
        ({"prompt": turns("q"), "chosen": turns("q", "42")[1:]}, {"column": "chosen"}),
        (
            {"conversations": shared(("human", "q")), "chosen": shared(("gpt", "42"))[0]},
            {"column": "chosen"},
        ),
    ],
)
def test_other_ways_to_write_one_down(row, options):
    expected = prepared(table("jsonl", [{"messages": turns("q", "42")}], "b"))
    assert prepared(table("jsonl", [row]), **options).fingerprint == expected.fingerprint


@pytest.mark.parametrize("extension", FORMATS)
def test_text_stays_text_and_keeps_its_cache(extension):
    path = table(extension, [{"text": "abc", "messages": turns("a", "b"), "prompt": "de"}])
    assert not holds_conversations(Source(path), "train")
    corpus = prepared(path)
    assert content(corpus)[0].tolist() == [256, *b"abc"] and not corpus.is_conversations
    assert corpus.key == prepared(path, ByteTokenizer()).key
    assert content(prepared(path, column="prompt"))[0].tolist() == [256, *b"de"]


def said(**changes):
    return {"messages": [turns("q")[0], {"role": "assistant", "content": "a"} | changes]}


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (said(role="narrator"), "message 2 has the role 'narrator'"),
        (said(role=None), "message 2 has no `role`"),
        (said(content=None), "message 2 .assistant. has no content"),
        (said(content={"a": 1}), "message 2 holds {'a': 1} where text"),
        (said(content=[{"type": "image_url", "image_url": "x"}]), "type 'image_url'"),
        (said(content="\ud83d"), "lone surrogate"),
        (said(weight=0.5), "weight 0.5"),
        (said(tool_calls=[{"name": "f", "arguments": "{a"}]), "calls f.*not valid JSON"),
        (said(tool_calls=[{"arguments": {}}]), "without a name"),
        (said() | {"tools": "[{"}, "`tools` is not valid JSON"),
        (said() | {"image": "cat.png"}, "`image`.*only text"),
        ({"messages": ["hello", "hi"]}, "message 1 needs a role and content"),
        ({"messages": 7}, "expected a list of messages"),
        ({"messages": turns("q", "a") * 1001}, "2,002 messages"),
        ({"instruction": "q", "output": None}, "`output` holds null"),
        ({"instruction": "q", "output": float("nan")}, "`output` holds nan"),
        ({"instruction": "q", "output": "a", "history": ["x"]}, "`history` must be"),
        ({"prompt": "q", "completion": ["a", "b"]}, "`completion` holds a list"),
        ({"prompt": "q", "completion": "a", "label": False}, "a bad one"),
        (said() | {"label": False}, "a bad one"),
        (said() | {"label": "maths", "kto_tag": 0}, "`kto_tag` marks the answer as a bad one"),
        (said(mask=1), "mask 1. Write `weight: 0`"),
        (said() | {"kto_tag": "FALSE"}, "`kto_tag` marks the answer as a bad one"),
        (said() | {"images": [], "audios": ["a.wav"]}, "`audios`.*only text"),
        ({"messages": turns("q", "a", "q"), "chosen": "a"}, "last answer is in `chosen`"),
        ({"prompt": "q"}, "its columns are those of prompts"),
        ({"say": "q"}, "no column 'text'"),
        ({"question": "q", "answer": "a"}, "form: prompt-completion"),
    ],
)
def test_a_bad_record_is_named(row, cause):
    with pytest.raises(UserError, match=f"a.jsonl, line 2: .*{cause}"):
        prepared(table("jsonl", [said(), row]))


@pytest.mark.parametrize("extension", FORMATS)
def test_a_label_of_zero_is_a_bad_answer_only_in_ktos_columns(extension):
    path = table(extension, [{"prompt": "q", "completion": "a", "label": n} for n in (1, 0)])
    with pytest.raises(UserError, match=r"`label` marks .* a bad one.*column: completion"):
        prepared(path)
    assert answers(prepared(path, form="prompt-completion", column="completion")) == ["a", "a"]
    for row in said(), {"instruction": "q", "output": "a"}, {"prompt": "q", "response": "a"}:
        assert answers(prepared(table(extension, [row | {"label": 0}]))) == ["a"]


@pytest.mark.parametrize(
    ("marks", "is_scored"),
    [
        ({"label": False}, False),
        ({"trainable": False}, False),
        ({"mask": True}, False),
        ({"weight": 1, "train": False}, False),
        ({"label": True, "trainable": True, "mask": False}, True),
        ({"label": "quality:4"}, True),
    ],
)
def test_an_answer_that_is_marked_is_not_scored(marks, is_scored):
    path = table("jsonl", [{"messages": said(**marks)["messages"] + turns("r", "b")}])
    assert answers(prepared(path)) == ["a"] * is_scored + ["b"]


def part(**marks):
    return [{"type": "text", "text": "a", **marks}]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (said(content=part(train=False)), "message 2 has a part with the train False"),
        (said(content=part(weight=0)), "has a part with the weight 0"),
        (said(content=part(weight=0.5)), "has a part with the weight 0.5"),
        (said(content=part(train=True), weight=0), "has a part with the train True"),
        (said(content=[{"type": "thinking", "thinking": "a", "mask": True}]), "the mask True"),
        (said(content="", tool_calls=[{"name": "a", "weight": 0}]), "a part with the weight 0"),
        (said(train_detail=[{"begin_offset": 0, "train": False}]), "has `train_detail`"),
        (said(label="false"), "has the label 'false'"),
        (said(label=0), "has the label 0"),
        (said(train="no"), "has the train 'no'"),
        *((said() | {"weight": value}, "its `weight` is") for value in ("abc", -1, False, "0.00")),
        (said() | {"kto_tag": "no"}, "its `kto_tag` is 'no'"),
        ({"prompt": "q", "completion": "a", "label": -1}, "its `label` is -1"),
    ],
)
def test_a_mark_that_cannot_be_obeyed_is_refused(row, cause):
    with pytest.raises(UserError, match=f"line 1: .*{cause}.*`train_on: every_answer`"):
        prepared(table("jsonl", [row]))
    assert "a" in answers(prepared("a.jsonl", train_on="every_answer"))[0]


def test_marks_on_parts_may_agree_with_their_message():
    messages = turns("q", part(weight=0), "r", part(train=True))
    messages[1]["weight"] = 0
    assert answers(prepared(table("jsonl", [{"messages": messages}]))) == ["a"]


def test_only_the_last_answer_can_be_scored():
    muted = turns("q", "d") + said(weight=0)["messages"]
    path = table("jsonl", [{"messages": turns("q", "b", "r", "c", "s")}, {"messages": muted}])
    assert answers(prepared(path)) == ["b", "c", "d"]
    assert answers(prepared(path, train_on="last_answer")) == ["c"]
    with pytest.raises(UserError, match="`train_on` applies only to messages"):
        prepared(table("jsonl", [{"text": "a"}]), train_on="last_answer")


@pytest.mark.parametrize("extension", FORMATS)
def test_a_record_has_its_own_template_arguments(extension):
    given = [{"enable_thinking": False, "of_another_template": 1}, {"enable_thinking": None}]
    path = table(extension, [said() | {"chat_template_kwargs": one} for one in given])
    corpus = prepared(path, with_template(STYLES["qwen3"]))
    assert answers(corpus) == ["a", "<think>\n\n</think>\n\na"]
    with pytest.raises(UserError, match="line 1: `chat_template_kwargs` must map names"):
        prepared(table("jsonl", [said() | {"chat_template_kwargs": [1]}]))


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("form", ["messages", "alpaca"])
def test_a_row_without_weight_is_not_scored(extension, form):
    weights = {"a": 0.0, "b": 0.5, "c": None}
    rows = [FORMS[form]("q", answer) | {"weight": weight} for answer, weight in weights.items()]
    assert answers(prepared(table(extension, rows))) == ["b", "c"]


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize(
    ("first", "second", "forms"),
    [
        ({"text": "t"}, said(), ("text", "messages")),
        ({"text": "t"}, {"instruction": "q", "output": "a"}, ("text", "alpaca")),
        (said(), {"conversations": shared(("human", "q"), ("gpt", "a"))}, ("messages", "sharegpt")),
    ],
)
def test_rows_of_a_second_kind_do_not_vanish(extension, first, second, forms):
    path = table(extension, [dict.fromkeys(second) | first, dict.fromkeys(first) | second])
    with pytest.raises(UserError, match=r"(line|row) \d+: `\w+` is empty, but .*`form`"):
        prepared(path)
    assert [prepared(path, form=form).documents for form in forms] == [1, 1]


def test_an_empty_text_beside_no_conversation_is_passed_over():
    rows = [{"text": text, "conversation": "id7"} for text in ("t", "")]
    rows += [{"text": None, "prompt": "q", "response": ""}]
    assert prepared(table("jsonl", rows)).documents == 1


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("answer", ["d", turns("c", "d")[1:], turns("a", "b", "c", "d")])
def test_a_completion_ends_messages_that_lack_their_answer(extension, answer):
    whole = turns("a", "b", "c", "d")
    expected = prepared(table("jsonl", [{"prompt": whole[:3], "completion": whole[3:]}], "b"))
    path = table(extension, [{"messages": whole[:3], "completion": answer}])
    assert prepared(path).fingerprint == expected.fingerprint
    path = table(extension, [{"messages": whole, "completion": answer}])
    assert answers(prepared(path)) == ["b", "d"]


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize(
    ("columns", "asked"),
    [
        ({"prompt": "q"}, "Do it\n\nq"),
        ({"instruction": "", "prompt": "q"}, "q"),
        ({"context": "c", "question": "q"}, "Do it\n\nc\n\nq"),
        ({"input": "", "context": "c"}, "Do it\n\nc"),
        ({"input": "q", "context": "c"}, "Do it\n\nq\n\nc"),
        ({"input": "q", "question": "q"}, "Do it\n\nq"),
        ({"prompt": "### Instruction:\nDo it\n\n### Output:\na"}, "Do it"),
        ({"prompt": turns("Do\nit")}, "Do it"),
    ],
)
def test_each_part_of_a_question_is_read_once(extension, columns, asked):
    expected = prepared(table("jsonl", [{"messages": turns(asked, "a")}], "b"))
    path = table(extension, [{"instruction": "Do it", "output": "a"} | columns])
    assert prepared(path).fingerprint == expected.fingerprint


@pytest.mark.parametrize(
    ("row", "empty"),
    [
        (said(content=None, refusal="no"), said(content="", refusal="no")),
        (said(thinking="hm"), said(reasoning_content="", thinking="hm")),
        (said() | {"system": "s"}, said() | {"system": "", "system_prompt": "s"}),
        (said() | {"tools": [TOOL]}, said() | {"tools": [], "functions": [TOOL]}),
    ],
)
def test_an_empty_field_hides_no_other(row, empty):
    expected = prepared(table("jsonl", [row], "b"))
    assert prepared(table("jsonl", [empty])).fingerprint == expected.fingerprint


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize("answer", [*turns("hi", "ho"), turns("hi", "ho")])
def test_an_answer_may_be_messages_written_as_json(extension, answer):
    path = table(extension, [{"instruction": "q", "output": json.dumps(answer)}])
    assert answers(prepared(path)) == [json.dumps(answer)]


def test_sources_that_cannot_be_read_as_one_kind():
    with pytest.raises(UserError, match="both text and conversations"):
        prepared(table("jsonl", [said(), {"text": "a"}]))
    with pytest.raises(UserError, match=r"line 2 is a conversation.*two sources"):
        prepared(table("jsonl", [{"text": "a"}, said()]))
    with pytest.raises(UserError, match="no answers to score"):
        prepared(table("jsonl", [said(weight=0), {"messages": turns("q")}]))
    with pytest.raises(UserError, match="no column for `form: alpaca`"):
        prepared("a.jsonl", form="alpaca")
    with pytest.raises(UserError, match="take no `separator`"):
        prepared("a.jsonl", separator="q")
    with pytest.raises(UserError, match="the tokenizer drops"):
        prepared(
            table("jsonl", [said(content="日本語")]), with_template(None, tokenizer_of("unigram"))
        )


def test_each_conversation_is_one_document_whatever_the_template(small_shards):
    rows = [{"messages": turns(f"q{n % 50}", "a" * 100)} for n in range(100)]
    path = table("jsonl", [{"messages": []}, *rows])
    chatml, other = prepared(path), prepared(path, with_template("headers"))
    assert chatml.fingerprint != other.fingerprint and len(chatml.stream.files) > 1
    one, two = ([row for index in c.indexes() for row in index] for c in (chatml, other))
    kept = [SIZE, OFFSET, DOCUMENT]
    assert [row[kept].tolist() for row in one] == [row[kept].tolist() for row in two]
    assert (chatml.documents, len({row[DOCUMENT] for row in one})) == (100, 50)
    for cap in range(200, len(chatml.stream), 1100):
        capped = prepared(path, max_tokens=cap)
        assert answers(capped) == ["a" * 100] * capped.documents
        assert cap - one[-1][TOKENS] < len(capped.stream) <= cap
    with pytest.raises(UserError, match="first conversation exceeds max_tokens"):
        prepared(path, max_tokens=50)


def test_the_sequences_of_a_conversation_fall_on_one_side_of_the_hold_out():
    rows = [{"messages": turns(f"{n}?", f"{n}a", "And?", f"{n}b")} for n in range(40)]
    Path("t.jinja").write_text(STYLES["qwen3"])
    data = LilmDataModule(table("jsonl", rows), val_fraction=0.2, chat_template="t.jinja")
    sides = []
    for split in "train", "val":
        text = data.prepared.split(split)["a"]
        found = scored_texts(data.tokenizer, text.read(0, len(text)), text.loss_mask(0, len(text)))
        sides.append(Counter(re.search(r"\d+", answer)[0] for answer in found))
        assert len(text.bounds()) - 1 == 2 * text.documents == len(found)
    assert all(sides) and len(sides[0]) + len(sides[1]) == 40


@pytest.mark.parametrize(
    ("style", "marks", "released"),
    [
        ("deepseek", {}, "1c8a7f7b02100b0f7792f304cf91bcea"),
        ("qwen3", {}, "e1b6b3497e5048a6a3b28d460952558c"),
        ("gpt-oss", {}, "c22f1cf82f67f6e8031ad7c252efd55d"),
        (
            "chatml",
            {"content": [{"text": "b", "train": False}]},
            "386c3c00b1c4e8263fc8c064a6e88b00",
        ),
    ],
)
def test_a_run_keeps_the_tokens_that_an_earlier_release_gave_it(style, marks, released):
    messages = said(reasoning_content="hm", **marks)["messages"] + turns("r", "c")
    row = {"messages": messages, "chat_template_kwargs": {"enable_thinking": False}}
    source, notes = Source(table("jsonl", [row])), []
    corpus = prepare_corpus("a", source, "train", with_template(STYLES[style]), released, notes)
    assert corpus.fingerprint == released and "when the run began" in notes[0]
    with suppress(UserError):  # A new run is not given them from the cache.
        assert prepared(source.path, corpus.tokenizer).fingerprint != released


def test_an_edited_template_gives_new_tokens():
    path = table("jsonl", [said()])
    template = "{%% for m in messages %%}%s{{ m.content }}<|end|>{%% endfor %%}"
    first, second = (prepared(path, with_template(template % mark)) for mark in "xy")
    assert first.tokenizer.fingerprint == second.tokenizer.fingerprint
    assert content(first)[0][1] == ord("x") and content(second)[0][1] == ord("y")


def test_labelled_ids_are_the_conversation_that_they_were_made_from():
    for template in None, "headers":  # of which the second starts with the end-of-text token
        tokenizer = with_template(template)
        ids, scored = (part.tolist() for part in encoded(tokenizer, turns("q", "a")))
        labels = [i if is_scored else -100 for i, is_scored in zip(ids, scored, strict=True)]
        labelled = prepared(table("jsonl", [{"input_ids": ids, "labels": labels}], "b"), tokenizer)
        assert labelled.is_conversations and not holds_conversations(Source("b.jsonl"), "train")
        assert labelled.fingerprint == prepared(table("jsonl", [said()]), tokenizer).fingerprint


def test_a_new_vocabulary_learns_from_all_but_the_held_out_conversations():
    words = [letter * 8 for letter in "bcdfghjklm"]
    source = Source(table("jsonl", [{"messages": turns("q", word)} for word in words]))
    hold_out = HoldOut(0.1, None)
    tokenizer = with_template(None, train_bpe(295, [source], hold_out))
    corpus = prepared("a.jsonl", tokenizer)
    (held,), index = hold_out.choose(corpus.indexes()), next(corpus.indexes())
    unlearned = [word for word in words if len(tokenizer.encode(word)) == 8]
    assert unlearned == [words[index[:, DOCUMENT].tolist().index(held)]]
    assert tokenizer.vocab_size == 297 and answers(corpus) == words


def test_a_url_is_known_for_conversations_when_its_server_is_gone(serve):
    table("jsonl", [said()])
    server = serve(SimpleHTTPRequestHandler, directory=Path.cwd())
    url = f"http://{server.address}/a.jsonl"
    before = prepared(url).fingerprint
    server.stop()
    assert holds_conversations(Source(url), "train") and prepared(url).fingerprint == before


def test_data_sets_as_the_datasets_library_saves_them():
    import datasets

    rows = [{"messages": turns(*pair)} for pair in PAIRS]
    rows[0]["messages"][1]["weight"] = 1
    expected, saved = prepared(table("jsonl", rows)), datasets.Dataset.from_list(rows)
    datasets.DatasetDict(train=saved).save_to_disk("saved")
    saved.to_parquet("layout/data/train-00000-of-00001.parquet")
    saved.to_csv("saved.csv")
    for path in "saved", "layout", "saved.csv":
        assert prepared(path).fingerprint == expected.fingerprint


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize(
    "text",
    ['{"from": "Oslo", "to": "Rome"}', '[{"role": "cook", "text": "Ann"}]', '{"role": "user"}'],
)
def test_a_text_that_is_json_stays_a_text(extension, text):
    corpus = prepared(table(extension, [{"prompt": text, "completion": text}]))
    expected = prepared(table("jsonl", [{"messages": turns(text, text)}], "b"))
    assert answers(corpus) == [text] and corpus.fingerprint == expected.fingerprint


@pytest.mark.parametrize("extension", FORMATS)
@pytest.mark.parametrize(
    ("prompt", "chosen"),
    [("q", "a"), ("q", turns("q", "a")), (turns("q"), turns("q", "a"))],
    ids=["texts", "whole", "whole after turns"],
)
def test_the_advice_for_a_preference_set_gives_each_question_once(extension, prompt, chosen):
    path = table(extension, [{"prompt": prompt, "chosen": chosen, "rejected": "no"}])
    with pytest.raises(UserError, match="`form: prompt-completion`, with `column` for the answer"):
        LilmDataModule(path, val_fraction=0).prepare()
    corpus = prepared(path, column="chosen", form="prompt-completion")
    expected = prepared(table("jsonl", [{"messages": turns("q", "a")}], "b"))
    assert corpus.fingerprint == expected.fingerprint


@pytest.mark.parametrize("extension", FORMATS)
def test_exchanges_keep_the_system_column_and_their_weights(extension):
    pairs = [{"human": "a", "assistant": "b", "weight": 0}, {"human": "c", "assistant": "d"}]
    messages = turns("a", "b", "c", "d", system="s")
    messages[2]["weight"] = 0
    corpus = prepared(table(extension, [{"system": "s", "conversation": pairs}]))
    assert corpus.fingerprint == prepared(table("jsonl", [{"messages": messages}], "b")).fingerprint


@pytest.mark.parametrize("extension", FORMATS)
def test_a_system_message_and_tools_among_the_templates_arguments(extension):
    plain = {"messages": turns("q", "a", system="s\n\n<tools>f</tools>")}
    expected = prepared(table("jsonl", [plain] * 2, "b"))
    extras = {"custom_instructions": "s", "xml_tools": ["<tools>f</tools>"], "python_tools": []}
    rows = [
        {"messages": turns("q", "a", system=system), "chat_template_kwargs": extras}
        for system in (None, "s")
    ]
    assert prepared(table(extension, rows)).fingerprint == expected.fingerprint
