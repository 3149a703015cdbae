"""Many texts at once: `answer`, `score` and `lightning chat --batch`."""

import json
import os
import signal
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
import torch.nn.functional as F

from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.errors import UserError
from lilm_lightning.release import Chat, Sampling, TrainedModel, answer, batch_answers, score
from lilm_lightning.release.questions import read_questions
from tests.chats import turns, with_template
from tests.release.models import untrained

SEEDED = Sampling(seed=1)


@pytest.fixture
def trained(monkeypatch):
    trained = untrained(with_template(), max_seq_len=512)
    monkeypatch.setattr(TrainedModel, "load", lambda *_: trained)
    return trained


@pytest.fixture
def batch(trained, command):
    def call(rows, *flags, code=0):
        Path("asked.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        given = "--ckpt_path=any", "--batch=asked.jsonl", "--seed=1", "--max_new_tokens=6"
        out, err = command("chat", *given, *flags, code=code)
        return [json.loads(line) for line in out.split("\n")[:-1]], err

    return call


def test_a_batch_answers_as_a_chat_does(trained):
    questions = ["one", "a longer question", "two"]
    expected = [Chat(trained, None, 8, SEEDED).reply(question) for question in questions]
    assert answer(trained, questions, 8, SEEDED) == expected
    assert len(set(expected)) == 3


def test_a_text_scores_its_mean_loss():
    trained, texts = untrained(), ["a heron", "é", "the sea " * 3]
    for text, loss in zip(texts, score(trained, texts), strict=True):
        ids = torch.tensor([trained.tokenizer.eot_id, *text.encode()])
        expected = F.cross_entropy(trained.model(ids[None, :-1])[0], ids[1:])
        assert loss == pytest.approx(expected.item(), abs=1e-5)
    assert score(trained, []) == [] and score(trained, ["x" * 100])[0] > 0
    with pytest.raises(UserError, match=r"texts\[1\] has no tokens"):
        score(trained, ["a", ""])
    with pytest.raises(TypeError, match="list of strings"):
        score(trained, "a")


def test_a_conversation_scores_its_last_answer(trained):
    chats = [turns("hi", "a heron"), turns("a", "b", "c", "é", system="S"), turns("hi", "")]
    for chat, loss in zip(chats, score(trained, chats), strict=True):
        prompt = format_of(trained.tokenizer).prompt(chat[:-1])
        said = [*chat[-1]["content"].encode(), trained.tokenizer.token_id("<|im_end|>")]
        logits = trained.model(torch.tensor([prompt + said[:-1]]))[0, len(prompt) - 1 :]
        assert loss == pytest.approx(F.cross_entropy(logits, torch.tensor(said)).item(), abs=1e-5)
    assert score(trained, chats[:1], tools=[{"name": "f"}]) != score(trained, chats[:1])
    with pytest.raises(UserError, match="must end with an answer"):
        score(trained, [turns("hi")])
    with pytest.raises(UserError, match="takes messages"):
        score(trained, ["<|im_start|>user\nhi<|im_end|>"])


def test_a_file_is_answered_in_its_order(trained, batch, monkeypatch):
    monkeypatch.setattr(batch_answers, "_GROUP", 2)
    rows = [
        {"prompt": "hi", "id": 7},
        {"messages": turns("a", "b", "a long one", "its reference answer")},
        "hi",
        {"instruction": "Add", "input": "1, 2", "output": "3", "system": "Own."},
        {"conversations": [{"from": "human", "value": "yo"}], "text": "yo"},
    ]
    asked = [["hi"], ["a", "b", "a long one"], ["hi"], ["Add\n\n1, 2"], ["yo"]]
    asked = [turns(*texts, system="Own." if n == 3 else "S") for n, texts in enumerate(asked)]
    results, err = batch(rows, "--system=S")
    assert [result["answer"] for result in results] == answer(trained, asked, 6, SEEDED)
    assert [result["row"] for result in results] == [1, 2, 3, 4, 5] and err == ""
    assert results[0]["answer"] != results[2]["answer"]


def test_a_row_brings_its_own_tools(trained, batch):
    Path("tools.json").write_text('[{"name": "common"}]')
    results, _ = batch([{"prompt": "a", "tools": [{"name": "own"}]}, "a"], "--tools=tools.json")
    expected = [answer(trained, ["a"], 6, SEEDED, [{"name": n}])[0] for n in ("own", "common")]
    assert [result["answer"] for result in results] == expected


def test_an_answer_says_how_it_ended(trained, batch, monkeypatch):
    tokens = [[65, 65], [trained.tokenizer.stop_ids[0], 66]]
    monkeypatch.setattr(Sampling, "choose", lambda *_: torch.tensor(tokens.pop(0)))
    assert batch(["longer", "a"], "--max_new_tokens=2")[0] == [
        {"row": 1, "answer": "A", "finish_reason": "stop"},
        {"row": 2, "answer": "AB", "finish_reason": "length"},
    ]


def test_a_row_that_cannot_be_asked_costs_no_other_its_answer(batch):
    results, err = batch(["a", "x" * 600, {"prompt": ""}, "b", "x" * 490], code=1)
    assert ["answer" in result for result in results] == [True, False, False, True, True]
    assert "line 2: The model's max_seq_len is 512" in results[1]["error"]
    assert "2 of 5 rows" in err and "asked.jsonl, line 2" in err


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (["a", {"messages": [{"role": "narrator"}]}], [], "line 2: message 1 has the role"),
        (["a", {"query": "b"}], [], "line 2: no column holds a question"),
        (["a", 7], [], "line 2: expected a conversation"),
        ([], [], "holds no questions"),
        (["a"], ["--batch=none.jsonl"], "no file none.jsonl"),
        (["a"], ["--batch=."], "a folder or a pipe"),
        (["a"], ["--prompt=b"], "either --batch or --prompt"),
        (["a"], ["--max_new_tokens=0"], "at least 1"),
    ],
)
def test_a_bad_file_or_flag_is_refused_before_any_work(batch, rows, flags, message):
    results, err = batch(rows, *flags, code=1)
    assert message in err and not results


def test_an_interruption_keeps_the_finished_answers(trained, batch):
    rows, passes = ["a", "x" * 490, "b"], iter(range(8))
    (finished,) = batch(rows[1:2])[0]

    def interrupt(*_):
        if next(passes, None) is None:
            os.kill(os.getpid(), signal.SIGTERM)

    trained.model.register_forward_pre_hook(interrupt)
    results, err = batch(rows, "--max_new_tokens=50", code=130)
    assert results == [finished | {"row": 2}] and "Only 1 of 3 rows" in err


def test_each_format_reads_alike():
    prompts = ["a, b", "é?"]
    Path("a.txt").write_bytes("\ufeffa, b\r\n\r\né?".encode())
    Path("a.csv").write_bytes('\ufeffPrompt\r\n"a, b"\r\né?\r\n'.encode())
    Path("a.json").write_text(json.dumps([{"prompt": p} for p in prompts], indent=2))
    pyarrow.parquet.write_table(pyarrow.table({"id": [1, 2], "prompt": prompts}), "a.parquet")
    for name in "a.txt", "a.csv", "a.json", "a.parquet":
        assert [one.messages for one in read_questions(Path(name))] == list(map(turns, prompts))
