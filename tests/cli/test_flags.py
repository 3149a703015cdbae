from pathlib import Path
from typing import Literal

import pytest

from lilm_lightning.cli import flags
from lilm_lightning.errors import UserError

TEXTS = [
    *("null", "123", "1e3", "2024", "007", "true", "a: b", "[x]", "{a}", "# c", "-"),
    *("", " a ", "'a'", "a\nb", "a=b", "${HOME}", "100%", "@file", "- item", "--- title", "é"),
]


def parsed(*words, with_settings=False):
    seen = {}

    def plain(
        names: list[str],
        *,
        prompt: str | None = None,
        seed: int | None = None,
        top_p: float = 1.0,
        out: Path | None = None,
        format: Literal["text", "json"] = "text",
    ):
        """Do one thing.

        Args:
            names: Some names.
            prompt: 100% text.
            seed: A number.
            top_p: A share.
            out: A folder.
            format: A choice.
        """
        seen.update(locals())

    def sweeping(
        *settings: str,
        config: list[Path],
        slurm: list[str] | None = None,
        check: bool = False,
        command_line: list[str],
    ):
        """Do another.

        Args:
            config: Files.
            slurm: Options.
            check: Stop early.
        """
        seen.update(locals())
        return 0

    assert flags.call("try", sweeping if with_settings else plain, list(words)) == 0
    return seen


@pytest.mark.parametrize("text", TEXTS)
def test_text_arrives_as_it_was_typed(text):
    assert parsed("a", "--prompt", text)["prompt"] == text
    assert parsed("a", f"--prompt={text}")["prompt"] == text
    assert parsed(text, "b")["names"] == [text, "b"]
    assert parsed("a", "--out", text)["out"] == Path(text)


def test_text_that_looks_like_a_flag_goes_after_an_equals_sign():
    assert parsed("a", "--prompt=-x")["prompt"] == "-x"


def test_a_setting_with_a_space_is_not_taken_for_a_file():
    seen = parsed("-c", "a", "--data.train=[a, b]", with_settings=True)
    assert (seen["config"], seen["settings"]) == ([Path("a")], ("--data.train", "[a, b]"))


def test_values_get_their_types_and_defaults():
    seen = parsed("2024", "--seed", "-3", "1e3", "--top_p", "1e-1")
    assert (seen["names"], seen["seed"], seen["top_p"]) == (["2024", "1e3"], -3, 0.1)
    assert (seen["prompt"], seen["out"], seen["format"]) == (None, None, "text")


def test_own_flags_are_told_from_settings():
    words = [
        "-c",
        "a",
        "--data.seq_len",
        "8",
        "--slurm",
        "a=b",
        "c=d",
        "--config=b",
        "--check",
        "--name=x",
        "--config",
        "c",
    ]
    seen = parsed(*words, with_settings=True)
    assert seen["config"] == [Path("a"), Path("b"), Path("c")]
    assert (seen["slurm"], seen["check"]) == (["a=b", "c=d"], True)
    assert seen["settings"] == ("--data.seq_len", "8", "--name=x")
    assert seen["command_line"] == words
    assert parsed("-c", "a", "--slurm", with_settings=True)["slurm"] == []
    seen = parsed("-c", "a", with_settings=True)
    assert (seen["slurm"], seen["check"]) == (None, False)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("a --seed x", "--seed: invalid"),
        ("a --seed 1.5", "--seed: invalid"),
        ("a --top_p null", "--top_p: invalid"),
        ("a --sede 1", "Did you mean --seed"),
        ("a --format xml", "--format: invalid choice.*json"),
        ("a --prompt", "--prompt: expected one argument"),
        ("a --prompt --seed 1", "--prompt: expected one argument"),
        ("a --out s3://bucket/x", "--out is the URL"),
        ("--seed 1", "names"),
    ],
)
def test_a_bad_flag_is_named(words, message):
    with pytest.raises(UserError, match=message):
        parsed(*words.split())


def test_the_help_is_the_docstring(capsys):
    with pytest.raises(SystemExit):
        parsed("--help")
    shown = " ".join(capsys.readouterr().out.split())
    assert all(text in shown for text in ("Do one thing.", "100% text.", "Default: 1.0."))
