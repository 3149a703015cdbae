import json
import random
import shlex
import string

import pytest

from lilm_lightning.redaction import is_redacted, redact, without_redacted
from tests.processes import QUICK


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("https://ann:s3cret@host:5000/a", "https://***@host:5000/a"),
        ("https://TOKEN@host/a.txt", "https://***@host/a.txt"),
        ("https://ann:***@host/a?sig=***&id=7", "https://***@host/a?sig=***&id=***"),
        ("postgresql+psycopg://ann:s@e/c#t@db/x", "postgresql+psycopg://***@db/x"),
        ("https://ann:12/34@host", "https://***@host"),
        ("https://ann:two words@host/a", "https://***@host/a"),
        ("https://ann:pa?ss@host/a?to=b@c&k=v", "https://***@host/a?to=***&k=***"),
        ("https://ann@lab.example:pw@host", "https://***@host"),
        ("https://host?to=a@b&auth=X", "https://host?to=***&auth=***"),
        ("mysql://db/x?user=ann&pw=a;b&charset=utf8", "mysql://db/x?user=***&pw=***&charset=utf8"),
        ("https://host/a?dG9rZW4=", "https://host/a?***"),
        ("https://host/a#TOKEN", "https://host/a#***"),
        ("https://host/a;jsessionid=X", "https://host/a;jsessionid=***"),
        ("zip://a.txt::https://T@host/a.zip?x=1", "zip://a.txt::https://***@host/a.zip?x=***"),
        ("[http://a/x?k=1,http://u:p@b/y]", "[http://a/x?k=***,http://***@b/y]"),
        ("at http://a:b@c and ann@d", "at http://***@c and ann@d"),
        ("Cannot read 'http://h/a?x=1': gone.", "Cannot read 'http://h/a?x=***': gone."),
        ("with url: /a.txt?auth=X (Caused by", "with url: /a.txt?auth=*** (Caused by"),
        ("https://host/s/q7Rk2mXw9ZpL4vB/a.txt?dl=1", "https://host/s/***/a.txt?dl=1"),
        (
            f"https://host/ann/{'5e' * 16}/raw/{'a1' * 20}/a",
            f"https://host/ann/***/raw/{'a1' * 20}/a",
        ),
        ("http://host/123e4567-e89b-12d3-a456-426614174000.txt.gz", "http://host/***.txt.gz"),
        ("https://u:p@host/bot12:AAHdq-TcvCH1vGWJxfSeof_SAs0K5P/x", "https://***@host/bot12:***/x"),
        ("AccountName=lab;AccountKey=a/b==;Port=1", "AccountName=lab;AccountKey=***;Port=1"),
    ],
)
def test_only_what_is_known_to_be_safe_stays_of_a_url(text, shown):
    assert redact(text) == redact(shown) == shown
    assert redact({"train": [text]}) == {"train": [shown]}
    assert is_redacted(shown)


@pytest.mark.parametrize(
    "text",
    [
        "hf://datasets/a/b@main/c",
        "http://127.0.0.1:8000/@ann/a.txt",
        "https://host/a.parquet?download=true",
        f"`mlflow ui`, then http://127.0.0.1:5000/#/experiments/1/runs/{'0a' * 16}",
        f"https://host/a/b/resolve/{'a1' * 20}/train-00000-of-00001-5e7cb295b9cff0bf.parquet",
        "https://host/1707947473347.0/CC-MAIN-20240220211055-20240221001055-00000.warc.wet.gz",
        "https://host/OpenWebText2Corpus2024/SmolLM2-135M-Instruct/TinyStoriesV2-GPT4-train.txt",
        f"https://host/ml/experiments/7/runs/{'0a' * 16}",
        f"s3://bucket/{'0a' * 16}/a.txt",
        "s3://bucket/year=2020/part-??.parquet",
        "abfs://corpus@lab.dfs.core.windows.net/a.txt",
        "sqlite:////home/ann@lab/mlflow.db",
        "data/token=7/part?.txt",
        "lightning fit --data.tokenizer gpt2 --sample_tokens 9 --data.train.max_tokens=50",
        "Unknown token: x, train/tokens: 5, eos_token='</s>', api_key=None",
    ],
)
def test_what_holds_no_secret_is_left_alone(text):
    assert redact(text) == text
    assert not is_redacted(text)


def test_no_password_survives_whatever_its_characters():
    generator = random.Random(0)
    for _ in range(2000):
        middle = "".join(generator.choices("a1:/@?#&;%+!$,.-_", k=generator.randrange(6)))
        url = f"https://USER:PW{middle}PW@host/a.txt?k=PW{middle}PW"
        shown = redact(url)
        assert "PW" not in shown and "USER" not in shown, url
        assert redact(shown) == shown, url


@pytest.mark.parametrize(
    ("alphabet", "least"),
    [
        (string.ascii_letters + string.digits, 0.99),
        (string.ascii_letters + string.digits + "-_", 0.98),
        (string.ascii_lowercase + string.digits, 0.98),
        ("0123456789abcdef", 1),
    ],
    ids=["base62", "base64url", "base36", "hex"],
)
def test_random_tokens_in_a_path_are_found(alphabet, least):
    generator = random.Random(0)
    tokens = ["".join(generator.choices(alphabet, k=32)) for _ in range(1000)]
    texts = [f"https://host/s/{token}/a.txt failed with url: /s/{token}/a.txt" for token in tokens]
    hidden = "https://host/s/***/a.txt failed with url: /s/***/a.txt"
    assert list(map(redact, texts)).count(hidden) >= least * len(texts)


SECRETS = {
    "api_key": "S1",
    "apiKey": "S2",
    "hf_token": "S3",
    "password": 1234,
    "credentials": {"id": "S4"},
    "headers": {"X-Lab": "S5"},
    "connection_string": "S6",
    "aws_secret_access_key": "S7",
    "webhook_url": "https://hooks.example/S8",
    "key": "S9",
    "auth_header": "Bearer S10",
    "hf_token_read": "S11",
}
PLAIN = {
    "tokenizer": "a",
    "n_token": 5,
    "experiment_key": "0A1",
    "max_tokens": 5,
    "eos_token": "b",
    "hf_token_file": "token.txt",
    "image": "repo/name:tag@sha256:0a1b",
    "sort_key": "val/loss",
    "token": True,
}


@pytest.mark.parametrize("section", ["init_args", "dict_kwargs"])
def test_secret_arguments_are_starred_and_then_dropped(section):
    def settings(arguments):
        return {"trainer": {"logger": [{"class_path": "my.Logger", section: arguments}]}}

    stored = redact(settings(SECRETS | PLAIN | {"uri": "http://u:p@host"}))
    assert stored == settings(dict.fromkeys(SECRETS, "***") | PLAIN | {"uri": "http://***@host"})
    assert without_redacted(stored) == settings(PLAIN)


def test_what_decides_a_result_loses_only_unmistakable_credentials():
    def settings(arguments):
        model = {"schedule": {"class_path": "my.Schedule", "init_args": arguments}}
        return {"model": model, "stages": {"anneal": {"model": model}}}

    deciding = {"shape_key": "Flat", "think_token": "<think>", "second_pass": "full"}
    credentials = {name: value for name, value in SECRETS.items() if name != "key"}
    stored = redact(settings(deciding | credentials))
    assert stored == settings(deciding | dict.fromkeys(credentials, "***"))


def test_flat_keys_are_judged_like_nested_ones():
    secret = {"trainer.logger.api_key": "S", "trainer.logger.headers.X-Lab": "S"}
    assert redact(secret) == dict.fromkeys(secret, "***")


def test_secrets_in_dotted_tags_command_lines_and_logins_are_starred():
    given = {"argv": ["--token", "S", "--name", "mine"], "db": "ann:S@host:5432/db"}
    shown = {"argv": ["--token", "***", "--name", "mine"], "db": "***@host:5432/db"}
    assert redact({"init_args": given}) == {"init_args": shown}
    assert without_redacted({"init_args": shown}) == {"init_args": {}}
    assert redact({"tags": {"wandb.api_key": "S"}}) == {"tags": {"wandb.api_key": "***"}}


@pytest.mark.parametrize("key", ["data.tokenizer", "data.chat_template", "model.init_from"])
def test_a_url_where_none_is_read_does_not_show_its_password(key, command):
    shown = command("fit", *QUICK, f"--{key}=http://ann:SECRET@127.0.0.1:9/a.json", code=1)
    assert "SECRET" not in shown.out + shown.err


def test_names_and_text_that_a_user_chose_are_not_taken_for_secrets():
    stored = {
        "fingerprints": {"train": {"secrets": "0a1b"}},
        "tags": {
            "data.epochs.passwords": "1.5",
            "model.flops_per_token": "9",
            "data.train.fingerprint": json.dumps({"token": "0a1b"}),
        },
        "stages": {"auth": {"steps": 5}},
        "sample_prompts": ["password=", "See https://host/?q=cats"],
        "data": {"train": {"separator": "***"}},
        "train/tokens": 5,
    }
    assert redact(stored) == without_redacted(stored) == stored
    assert not is_redacted(stored)


@pytest.mark.parametrize(
    "words",
    [
        ["--trainer.logger.init_args.api_key", "SECRET"],
        ["--trainer.logger.api_key=SECRET"],
        ["--model.objective.api_key", "SECRET"],
        ["--stages.two.model.objective.hf_token=SECRET"],
        ["--trainer.logger.password", "SECRET it's SECRET"],
        ["--trainer.logger.password=SECRET it's SECRET"],
        ["--trainer.logger.dict_kwargs.headers.X-Lab", "SECRET"],
        ["--trainer.logger", "{class_path: L, init_args: {api_key: SECRET, project: p}}"],
        ["--trainer.callbacks+", '{"init_args":{"headers":{"A":"SECRET","B":"SECRET"}}}'],
        ["--data.train", "https://SECRET@host/a?b=SECRET&c=SECRET"],
    ],
)
def test_a_printed_command_holds_no_secret(words):
    shown = redact(shlex.join(["lightning", "fit", *words, "--name", "mine"]))
    assert "SECRET" not in shown
    assert shlex.split(shown)[-2:] == ["--name", "mine"]


@pytest.mark.parametrize(
    "message",
    [
        "Got Namespace(api_key='SECRET', project='p')",
        "Got {'init_args': {'token': 'SECRET'}}",
        "Bad YAML in line 3:\n      api_key: SECRET\n      ^",
    ],
)
def test_a_message_that_quotes_settings_holds_no_secret(message):
    assert redact(message) == message.replace("SECRET", "***")
