"""Tools, reasoning and template arguments at inference are as they were in training."""

import io
import json
import random
import sys
from pathlib import Path

import mlflow.pyfunc
import pytest
import torch
import yaml
from mlflow.pyfunc.scoring_server import invocations

from lilm_lightning.data.read.messages import conversation_of
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.tokenizer import ByteTokenizer
from lilm_lightning.errors import UserError
from lilm_lightning.release import Chat, Sampling, TrainedModel, answer, generate
from lilm_lightning.release.harness_model import HarnessModel
from tests import styles
from tests.chats import TOOL, spelt, turns, with_template
from tests.processes import fit
from tests.records import curve, only_run
from tests.release.families import tokenizer_of
from tests.release.models import untrained
from tests.release.test_evaluate import requests

GREEDY = Sampling(temperature=0)
OFFER = "{% if tools %}<|tools|>{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
ASK = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
STYLES = {
    "chatml": None,
    # Calls as Python, between control tokens.
    "python": OFFER + "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% if m.tool_calls %}<|calls_from|>[{% for c in m.tool_calls %}{{ c.function.name }}("
    "{% for k, v in c.function.arguments.items() %}{{ k }}={{ v | tojson }}{% endfor %})"
    "{% endfor %}]<|calls_to|>{% endif %}<|end|>{% endfor %}" + ASK,
    # A space before an answer but not before a call, and a result that names its call.
    "ids": OFFER + "{% for m in messages %}{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}:{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ ' ' + m.content if m.content }}{% for c in m.tool_calls %}[TOOL_CALLS]"
    "{{ c.function | tojson }}#{{ c.id }}{% endfor %}</s>{% endif %}{% endfor %}",
    # Reasoning between control tokens, kept since the last question. Calls have their own end.
    "channels": OFFER + "{% for m in messages %}<|{{ m.role }}|>{{ m.name }}"
    "{% set later = messages[loop.index:] | map(attribute='role') | list %}"
    "{% if m.thinking and 'user' not in later %}<|muse|>{{ m.thinking }}<|done|>{% endif %}"
    "{% for c in m.tool_calls %}<|to|>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% else %}<|say|>{{ m.content }}{% endfor %}"
    "{{ '<|call|>' if m.tool_calls else '<|return|>' }}{% endfor %}" + ASK,
    # The prompt opens the reasoning, and the history has none.
    "opened": OFFER + "{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
    "{% for c in m.tool_calls %}<|to|>{{ c.function | tojson }}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{{ '<think>\\n' }}{% endif %}",
}


def call(*cities):
    calls = [{"id": f"{c:x<9}", "name": "weather", "arguments": {"city": c}} for c in cities]
    return {"role": "assistant", "tool_calls": calls}


def result(city, text):
    return {"role": "tool", "name": "weather", "tool_call_id": f"{city:x<9}", "content": text}


def reply_ids(tokenizer, messages, tools=None):
    """The prompt of the last message and its reply, as training has them."""
    conversation = conversation_of(messages[-1:], tools, unscored=messages[:-1])
    ((ids, scored),) = encoder_of(tokenizer).encode(conversation)
    return ids[: scored.argmax()].tolist(), ids[scored].tolist()


@pytest.fixture
def script(monkeypatch):
    """The tokens that any model writes next."""
    tokens = []
    monkeypatch.setattr(Sampling, "choose", lambda *_: torch.tensor([tokens.pop(0)]))
    return tokens


@pytest.mark.parametrize("family", ["bytes", "byte-level-with-space", "byte-fallback"])
@pytest.mark.parametrize("reasons", [False, True])
@pytest.mark.parametrize("style", STYLES)
def test_each_turn_is_asked_as_in_training(style, reasons, family, script):
    tokenizer = with_template(STYLES[style], tokenizer_of(family))
    thought = {"reasoning_content": "the sea"} if reasons else {}
    said = {"role": "assistant", "content": "a <|end|> <|im_end|> hero", **thought}
    question = {"role": "user", "content": "cat <|to|>?"}
    whole = [question, call("Oban") | thought, result("Oban", "wet"), said, question]
    whole += [call("Ayr", "Wick") | thought, result("Ayr", "dry"), result("Wick", "{}"), said]
    chat, start = Chat(untrained(tokenizer, max_seq_len=2048), tools=[TOOL]), 0
    shown = []  # The history of a client that has only the texts.
    for end in 1, 3, 5, 8:
        prompt, reply = reply_ids(tokenizer, whole[: end + 1], [TOOL])
        script.extend(reply)
        new = [message["content"] for message in whole[start:end]]
        is_question = whole[start]["role"] == "user"
        text = chat.reply(*new) if is_question else chat.reply(tool_results=new)
        assert chat._prefixes[-1].ids == prompt + reply[:-1]
        shown += whole[start:end]
        assert format_of(tokenizer).prompt(shown, [TOOL]) == prompt
        assert ("the sea" in text) == reasons
        shown, start = [*shown, {"role": "assistant", "content": text}], end + 1
        if is_question and style != "python":
            expected = [one["arguments"] for one in whole[end]["tool_calls"]]
            assert [one["function"]["arguments"] for one in chat.tool_calls] == expected


@pytest.mark.parametrize("family", ["bytes", "byte-fallback"])
@pytest.mark.parametrize("style", styles.STYLES)
def test_a_model_that_writes_what_it_was_taught_is_asked_as_in_training(style, family):
    tokenizer, rng = with_template(styles.STYLES[style], tokenizer_of(family)), random.Random(0)
    chat_format = format_of(tokenizer)
    for _ in range(5):
        record, shown = styles.random_record(rng), []
        messages, tools = conversation_of(record["messages"]).messages, record["tools"]
        for end, message in enumerate(messages, 1):
            if message["role"] == "assistant":
                prompt, reply = reply_ids(tokenizer, messages[:end], tools)
                assert spelt(tokenizer, chat_format.prompt(shown, tools)) == spelt(
                    tokenizer, prompt
                )
                assert chat_format.prompt(shown, tools) == prompt
                text = Answer(chat_format, prompt).extend(reply)
                message = {"role": "assistant", "content": text}
            shown.append(message)


def test_a_marker_that_the_template_never_names_is_kept(script):
    tokenizer = with_template(None, ByteTokenizer(["<|own|>"]))
    chat, own = Chat(untrained(tokenizer, max_seq_len=128)), tokenizer.token_id("<|own|>")
    script.extend([own, tokenizer.token_id("<|im_start|>"), *b"f", *tokenizer.stop_ids[:1] * 2])
    assert chat.reply("<|own|>") == "<|own|>f"
    chat.reply(tool_results=["<|own|>"])
    assert chat._prefixes[-1].ids.count(own) == 1


def test_results_must_match_the_calls_and_stay_with_their_question(script):
    tokenizer = with_template(STYLES["channels"])
    chat = Chat(untrained(tokenizer, max_seq_len=180), None, 60, tools=[TOOL])
    with pytest.raises(UserError, match="must follow the answer"):
        chat.reply(tool_results=["wet"])
    for messages in turns("x" * 60, "y"), [*turns("?"), call("Ayr", "Wick")]:
        script.extend(reply_ids(tokenizer, messages)[1])
        chat.reply(messages[0]["content"])
    with pytest.raises(UserError, match="makes 2 calls"):
        chat.reply(tool_results=["wet"])
    script.append(tokenizer.stop_ids[0])
    chat.reply(tool_results=["wet", {"dry": True}])
    roles = [message["role"] for message in chat.messages]
    assert (chat.forgotten, roles) == (1, ["user", "assistant", "tool", "tool", "assistant"])


def test_a_malformed_or_looping_call_stays_text():
    parse = format_of(with_template()).parse
    one = '<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>'
    assert len(parse(f"{one}\n{one}")["tool_calls"]) == 2
    for text in one.replace("1", "?"), f"{one}\n" * 200 + "<tool":
        assert parse(text) == {"role": "assistant", "content": text}


@pytest.mark.parametrize("style", ["chatml", "channels", "opened", "ids"])
def test_a_task_scores_what_follows_the_reasoning(style, script):
    tokenizer = with_template(STYLES[style])
    model = HarnessModel(untrained(tokenizer, max_seq_len=128), 1)
    context = model.apply_chat_template(turns("?"))

    def scored(message, **settings):
        script[:] = reply_ids(tokenizer, [*turns("?"), {"role": "assistant", **message}])[1]
        return model.generate_until(requests((context, settings)))[0]

    for thought in {"reasoning_content": "Hm.\n\nIt swims."}, {}:
        message = {"content": "fish. Yes", **thought}
        assert scored(message, until=["\n\n", "."]) == "fish"
        assert scored(message, max_gen_toks=3) == "fis"
    assert not model.long_answers.total()
    assert scored({"content": "fish", "reasoning_content": "hm" * 99}, max_gen_toks=3) == ""
    assert model.long_answers.total() == 1


@pytest.mark.parametrize("style", ["channels", "opened", "ids"])
def test_a_choice_is_scored_where_training_puts_an_answer(style):
    trained = untrained(with_template(STYLES[style]), max_seq_len=128)
    model = HarnessModel(trained, 1)
    ((score, _),) = model.loglikelihood(requests((model.apply_chat_template(turns("?")), "yes")))
    prompt, reply = reply_ids(trained.tokenizer, turns("?", "yes"))
    ids = torch.tensor(prompt + reply[:-1])
    chances = trained.model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
    assert score == pytest.approx(chances[-3:].sum().item(), abs=1e-4)


CALL = '<|calls_from|>[weather(city="Ayr")]<|calls_to|>'
LESSONS = [
    {
        "messages": [*turns("Ayr?"), call("Ayr"), result("Ayr", r), *turns("", a)[1:]],
        "tools": [TOOL],
    }
    for r, a in (("wet", "Stay in."), ("dry", "Go out."))
] + [
    {"messages": turns("Ayr?", "No idea.")},
    {"messages": [*turns("Call"), call("Ayr")]},
    {"messages": turns("Ayr?", "No."), "chat_template_kwargs": {"terse": True}},
]


@pytest.fixture(scope="module")
def tool_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        Path("chats.jsonl").write_text("".join(json.dumps(one) + "\n" for one in LESSONS) * 20)
        Path("t.jinja").write_text("{{ 'Be terse.' if terse }}" + STYLES["python"])
        data = "--data.train=chats.jsonl", "--data.val=chats.jsonl", "--data.chat_template=t.jinja"
        steps = "--trainer.max_steps=150", "--validate_every=150", "--checkpoint_every=150"
        flags = "--trainer.precision=32-true", "--sample_prompts=[Call]"
        fit(*data, *steps, *flags, env={"LILM_CACHE": str(folder / "cache")})
        return only_run().resolve()


def test_a_sample_shows_its_markers(tool_run):
    assert CALL in (tool_run / "artifacts/samples/step-0000150.txt").read_text()


def test_the_command_takes_tools_their_results_and_arguments(tool_run, command, monkeypatch):
    chat = "chat", "--ckpt_path", tool_run, "--temperature=0"
    assert "tools.json" in command(*chat, "--tools=tools.json", code=1).err
    Path("tools.json").write_text("[{}]")
    assert "has no name" in command(*chat, "--tools=tools.json", code=1).err
    Path("tools.json").write_text(json.dumps([TOOL]))
    for weather, advice in ("wet", "Stay in."), ("dry", "Go out."):
        typed = io.BytesIO(f"Ayr?\n/tool {weather}".encode())
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(typed))
        assert command(*chat, "--tools=tools.json").out == f"{CALL}\n{advice}\n"
    assert command(*chat, "--prompt=Ayr?").out == "No idea."
    ask = *chat, "--prompt=Ayr?", "--chat_template_kwargs"
    assert command(*ask, '{"terse": true}').out == "No."
    assert "takes no `tersely`" in command(*ask, '{"tersely": true}', code=1).err
    assert "invalid json_object" in command(*ask, "[1]", code=1).err


def test_a_batch_is_answered_and_a_spelt_template_is_refused(tool_run):
    trained = TrainedModel.load(tool_run)
    with pytest.raises(UserError, match=r"template's <\|assistant\|>.*\n.*release\.answer"):
        generate(trained, ["plain", "<|user|>Ayr?<|end|><|assistant|>"])
    with pytest.raises(UserError, match="without --no_template"):
        HarnessModel(trained, 1).generate_until(requests(("<|user|>Ayr?", {})))
    asked = ["Ayr?", [*turns("Ayr?", CALL), result("Ayr", "dry")]]
    assert answer(trained, asked, None, GREEDY, [TOOL]) == [CALL, "Go out."]
    assert answer(trained, ["Ayr?"], 2, GREEDY, None, {"terse": True}) == ["No"]


def test_evaluate_offers_tools_from_a_file_or_a_column(tool_run, command):
    Path("tasks").mkdir()
    for name, row in ("bare", {}), ("own", {"tools": [TOOL]}), ("short", {"a": "No."}):
        Path(f"{name}.jsonl").write_text(json.dumps({"q": "Ayr?", "a": CALL} | row))
        task = {
            "task": name,
            "dataset_path": "json",
            "dataset_kwargs": {"data_files": {"test": f"{name}.jsonl"}},
            "test_split": "test",
            "doc_to_text": "q",
            "doc_to_target": "a",
            "metric_list": [{"metric": "exact_match"}],
        }
        Path("tasks", f"{name}.yaml").write_text(yaml.safe_dump(task))
    Path("tools.json").write_text(json.dumps([TOOL]))
    evaluate = "evaluate", "--ckpt_path", tool_run, "--include_path=tasks"
    command(*evaluate, "--tasks=bare,own")
    command(*evaluate, "--tasks=bare", "--tools=tools.json")
    command(*evaluate, "--tasks=short", '--chat_template_kwargs={"terse": true}')
    scores = {"bare-chat": 0, "own-chat": 1, "bare-chat-tools": 1, "short-chat-terse_true": 1}
    for name, score in scores.items():
        assert curve(tool_run, f"eval/{name}/exact_match") == {150: score}
    bare, offered = (curve(tool_run, f"eval/bare-chat{e}/fingerprint") for e in ("", "-tools"))
    assert bare != offered
    refused = command(*evaluate, "--tasks=bare", "--tools=tools.json", "--no_template", code=1)
    assert "asked in its template" in refused.err


def test_a_served_model_calls_a_tool_and_takes_its_result(tool_run, store, command):
    command("export", "--ckpt_path", tool_run, "--out=out", "--register=tools", "--skip_check")
    model = mlflow.pyfunc.load_model("models:/tools/1")

    def posted(**body):
        return json.loads(invocations(json.dumps(body), "application/json", model, None).response)

    asked = {"messages": turns("Ayr?"), "tools": [TOOL]}
    terse = {"messages": turns("Ayr?"), "chat_template_kwargs": {"terse": True}}
    assert posted(**asked, temperature=0) == [CALL]
    assert posted(**terse, temperature=0) == ["No."]
    several = posted(inputs=[asked, terse], params={"temperature": 0})
    assert several == {"predictions": [CALL, "No."]}
    for called in turns("Ayr?", CALL), [*turns("Ayr?"), call("Ayr")]:
        messages = [*called, result("Ayr", "wet")]
        assert posted(messages=messages, tools=[TOOL], temperature=0) == ["Stay in."]
