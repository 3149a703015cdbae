import re
import sys

from lilm_lightning.errors import UserError
from lilm_lightning.release import Sampling, stream
from lilm_lightning.release.arguments import load_model, model_parser
from lilm_lightning.release.generation import DEFAULT_NEW_TOKENS

_TERMINAL_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: list[str]) -> int:
    description = "Continue a prompt. Only the continuation goes to standard output."
    parser = model_parser("generate", description, computes=True)
    add = parser.add_argument
    add("--prompt", default="", metavar="T", help="Default: none, which starts a new document.")
    add(
        "--max_new_tokens",
        type=int,
        metavar="N",
        help=f"Default: {DEFAULT_NEW_TOKENS}, or as many as max_seq_len leaves room for.",
    )
    add("--temperature", type=float, default=1.0, metavar="X", help="0 is greedy. Default: 1.")
    add("--top_k", type=int, default=0, metavar="K", help="Draw from the K likeliest tokens.")
    add("--top_p", type=float, default=1.0, metavar="X", help="Draw from the likeliest share X.")
    add("--seed", type=int, metavar="N", help="Makes the text repeatable.")
    options = parser.parse_args(arguments)
    try:
        sampling = Sampling(options.temperature, options.top_k, options.top_p, options.seed)
    except ValueError as error:
        raise UserError(f"--{error}") from None

    is_terminal = sys.stdout.isatty()
    for piece in stream(load_model(options), options.prompt, options.max_new_tokens, sampling):
        # A terminal would obey the escape sequences that a model can write.
        shown = _TERMINAL_CONTROLS.sub("\ufffd", piece) if is_terminal else piece
        sys.stdout.buffer.write(shown.encode())
        sys.stdout.buffer.flush()
    if is_terminal:
        print()
    return 0
