import json
import signal
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lilm_lightning.cli.generate import checked_sampling, load_and_announce, read_tools, show
from lilm_lightning.cli.importing import heavy_imports
from lilm_lightning.data.read.messages import Conversation
from lilm_lightning.errors import UserError

if TYPE_CHECKING:
    from lilm_lightning.release import Chat, Sampling, TrainedModel
    from lilm_lightning.release.batch_answers import Defaults

_WELCOME = (
    "Ctrl-C stops an answer, /new starts again, and /exit or Ctrl-D leaves. "
    "End a line with \\ to go on below."
)


def command(
    *,
    ckpt_path: str,
    prompt: str | None = None,
    batch: Path | None = None,
    system: str | None = None,
    tools: Path | None = None,
    chat_template_kwargs: dict[str, Any] | None = None,
    max_new_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    average: int = 1,
    name: str | None = None,
    device: str | None = None,
    mixer: list[str] | None = None,
) -> None:
    """Talk to a model that was trained on conversations. Only its answers go to standard output.

    Args:
        prompt: Answer this one message and leave. Without it, each line of input is a message.
        batch: Answer each conversation in this file, and print the answers as JSON Lines.
        system: A system message, which the model sees before every other.
        tools: A JSON file of tools that the model may call. Answer a call with `/tool RESULT`.
        chat_template_kwargs: Arguments of the chat template, as in '{"enable_thinking": false}'.
        max_new_tokens: The most in one answer. By default 256.
    """
    with heavy_imports():
        from lilm_lightning.release import Chat
        from lilm_lightning.release.batch_answers import Defaults
        from lilm_lightning.release.questions import read_questions

    sampling = checked_sampling(temperature, top_k, top_p, seed)
    if batch is not None and prompt is not None:
        raise UserError("Give either --batch or --prompt.")
    questions = read_questions(batch) if batch else None
    trained = load_and_announce(ckpt_path, name, device, average, mixer)
    if questions:
        defaults = Defaults(system, read_tools(tools), chat_template_kwargs)
        _answer_all(trained, questions, defaults, max_new_tokens, sampling)
        return
    chat = Chat(trained, system, max_new_tokens, sampling, read_tools(tools), chat_template_kwargs)
    results: list[str] = []
    if prompt is not None:
        _answer(chat, chat.stream(prompt), end="\n" * sys.stdout.isatty())
    elif sys.stdin.isatty():
        _converse(chat, results)
    else:
        for line in sys.stdin.buffer:
            text = line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n")
            if text.strip():
                _send(chat, text, results)


def _answer_all(
    trained: "TrainedModel",
    questions: list[Conversation],
    defaults: "Defaults",
    max_new_tokens: int | None,
    sampling: "Sampling",
) -> None:
    from lilm_lightning.release.batch_answers import answer_in_order

    reported, errors = 0, []

    def report(result: dict[str, Any]) -> None:
        nonlocal reported
        show(json.dumps(result, ensure_ascii=False) + "\n")
        reported += 1
        if "error" in result:
            errors.append(result["error"])

    # A scheduler ends a job with SIGTERM, and the finished answers should be written then too.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        answer_in_order(trained, questions, defaults, max_new_tokens, sampling, report)
    except KeyboardInterrupt:
        _note(f"Only {reported:,} of {len(questions):,} rows are written. Each has its `row`.")
        raise
    finally:
        signal.signal(signal.SIGTERM, previous)
    if errors:
        raise UserError(
            f"{len(errors):,} of {len(questions):,} rows have an `error` in place of an answer. "
            f"The first is {errors[0]}"
        )


def _converse(chat: "Chat", results: list[str]) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401 - gives `input` its line editing and history

    # Whatever descends from a script's background job starts with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    _note(_WELCOME)
    for text in _typed():
        if text.strip() == "/exit":
            return
        if text.strip() == "/new":
            chat.clear()
            results.clear()
            _note("[A new conversation.]")
            continue
        try:
            _send(chat, text, results)
        except KeyboardInterrupt:
            _note("\n[Stopped.]")
        except UserError as error:
            _note(f"error: {error}")


def _typed() -> Iterator[str]:
    """Read messages from the terminal. Ctrl-C drops one that is being typed, as in a shell."""
    while True:
        try:
            lines = [_line("\n> ")]
            while lines[-1].endswith("\\"):
                lines[-1:] = lines[-1][:-1], _line("  ")
        except EOFError:
            _note("")
            return
        except KeyboardInterrupt:
            _note("\n[/exit or Ctrl-D leaves.]")
            continue
        if "".join(lines).strip():
            yield "\n".join(lines)


def _line(mark: str) -> str:
    is_shown = sys.stdout.isatty()  # If not, `input` would write the mark among the answers.
    print(mark[: mark.count("\n")] if is_shown else mark, end="", file=sys.stderr, flush=True)
    try:
        return input(mark.lstrip("\n") if is_shown else "")
    except UnicodeDecodeError:
        _note("error: That line is not valid UTF-8. Check the terminal's encoding.")
        return ""


def _send(chat: "Chat", text: str, results: list[str]) -> None:
    """Send a message, or keep a tool's result in `results` until each call has one."""
    if text.startswith("/tool "):
        results.append(text.removeprefix("/tool "))
        if len(results) < len(chat.tool_calls):
            return
        pieces = chat.stream(tool_results=list(results))
    else:
        pieces = chat.stream(text)
    results.clear()
    _answer(chat, pieces, end="\n")


def _answer(chat: "Chat", pieces: Generator[str, None, None], end: str) -> None:
    with closing(pieces):
        for piece in pieces:
            show(piece)
    show(end)
    if chat.forgotten:
        count = "exchange" if chat.forgotten == 1 else f"{chat.forgotten} exchanges"
        _note(f"[The model no longer sees the oldest {count}, for lack of room.]")
    if chat.was_cut:
        _note("\n" * (not end) + "[Cut short by --max_new_tokens or the model's max_seq_len.]")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
