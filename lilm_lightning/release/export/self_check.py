"""Running an export in its runtime, and comparing it with the model that it was made from."""

import shutil
import unicodedata
from contextlib import suppress
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from packaging.version import Version
from torch import Tensor

from lilm_lightning.checkpoints.stock.gguf_vocabulary import is_like_qwen
from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.chat_encoder import encoder_of
from lilm_lightning.data.tokens.prompts import document_start
from lilm_lightning.errors import UserError
from lilm_lightning.escaping import printable
from lilm_lightning.release.export.stock import llama_cpp
from lilm_lightning.release.trained import TrainedModel

TEXT = (
    "The café's menu isn't long: 12345 teas, at €3.50 or ½ off.\n\n"
    "    def größe(x):\r\n\treturn x**2  # 東京は晴れ, Привет, مرحبا, नमस्ते, e\u0301 👩‍🔬 I'LL go"
)
_CONVERSATION = [
    {"role": "user", "content": "Hello, 世界!"},
    {"role": "assistant", "content": "Grüß dich."},
    {"role": "user", "content": "What is 12 + 345?"},
]
# Of the largest logit. Rounding in float32 stays far below it, and a wrong weight far above.
_FLOAT32_ERROR = 1e-4
# In nats a token. Beyond this, rounded weights are another model.
_ROUNDED_KL = 0.1
_OLDEST_FOR_OUR_CODE = Version("5.27")


class Agreement(NamedTuple):
    largest_error: float
    mean_kl: float

    @classmethod
    def between(cls, ours: Tensor, theirs: Tensor) -> "Agreement":
        p, q = (logits.double().log_softmax(-1) for logits in (ours, theirs))
        return cls(float((ours - theirs).abs().max()), float((p.exp() * (p - q)).sum(-1).mean()))


@torch.no_grad()
def own_logits(trained: TrainedModel, ids: list[int]) -> Tensor:
    """Compute the trained model's logits for as many of the tokens as it takes."""
    model = trained.model
    inputs = torch.tensor([ids[: model.config.max_seq_len]], device=model.head.weight.device)
    logits: Tensor = model(inputs)[0, :, : trained.tokenizer.vocab_size].cpu()
    return logits


def check_transformers(trained: TrainedModel, folder: Path, dtype: str, has_code: bool) -> str:
    """Load a folder in transformers, and say what was checked. A difference is a UserError."""
    if not find_spec("transformers"):
        return "Not checked, and loading it needs transformers: pip install transformers"
    import transformers

    if has_code and Version(transformers.__version__).release < _OLDEST_FOR_OUR_CODE.release:
        return (
            f"Not checked, and loading it needs transformers {_OLDEST_FOR_OUR_CODE} or newer: "
            "pip install --upgrade transformers"
        )
    runtime, text = f"transformers {transformers.__version__}", _encodable(trained.tokenizer)
    ids = document_start(trained.tokenizer, text)
    ours = own_logits(trained, ids)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with torch.no_grad():
            load: dict[str, Any] = {"trust_remote_code": has_code, "local_files_only": True}
            tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder, **load)
            model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, **load)
            their_ids = tokenizer(text).input_ids
            theirs = model(torch.tensor([ids[: len(ours)]])).logits[0]
            if trained.tokenizer.chat:
                prompt = tokenizer.apply_chat_template(_CONVERSATION, add_generation_prompt=True)
    except Exception as error:  # Another release of transformers can raise anything.
        raise _failed(runtime, f"{type(error).__name__}: {error}") from error
    found = [_same_tokens(runtime, "a mixed-script text", ids, their_ids)]
    if trained.tokenizer.chat:
        expected = encoder_of(trained.tokenizer).prompt(_CONVERSATION)
        found.append(_same_tokens(runtime, "a conversation", expected, prompt["input_ids"]))
    return _report(runtime, found, _same_logits(runtime, ours, theirs, dtype))


def check_llama_cpp(trained: TrainedModel, file: Path, dtype: str) -> str:
    """Run a GGUF file in llama.cpp, and say what was checked. A difference is a UserError."""
    if not shutil.which(llama_cpp.TOKENIZE):
        return f"Not checked, as llama.cpp's {llama_cpp.TOKENIZE} is not on the PATH."
    runtime, tokenizer = "llama.cpp", trained.tokenizer
    start = [] if tokenizer.chat else [tokenizer.eot_id]
    body = unicodedata.normalize("NFC", TEXT) if is_like_qwen(tokenizer) else TEXT
    # llama-results can abort unless the number of tokens is a multiple of four.
    endings = ".a" * 4, " 1,b" * 2
    texts = (body + ending[:length] for ending, length in product(endings, range(9)))
    text = next((t for t in texts if (len(start) + len(tokenizer.encode(t))) % 4 == 0), body)
    ids = start + tokenizer.encode(text)
    try:
        found = [_same_tokens(runtime, "a mixed-script text", ids, llama_cpp.token_ids(file, text))]
        if tokenizer.chat:
            written = tokenizer.chat.render(_CONVERSATION, add_generation_prompt=True)
            their_ids = llama_cpp.token_ids(file, written, control_tokens=True)
            expected = encoder_of(tokenizer).prompt(_CONVERSATION)
            found.append(_same_tokens(runtime, "a conversation", expected, their_ids))
        if not shutil.which(llama_cpp.RESULTS):
            return _report(runtime, found, f"not the logits, which need {llama_cpp.RESULTS}")
        _, theirs = llama_cpp.logits(file, text, context=len(ids))
    except llama_cpp.Failure as error:
        raise _failed(runtime, str(error)) from error
    return _report(runtime, found, _same_logits(runtime, own_logits(trained, ids), theirs, dtype))


def _encodable(tokenizer: Tokenizer) -> str:
    """Give a text to check with. A tokenizer with no unknown token may refuse the usual one."""
    for text in (TEXT, tokenizer.decode(range(min(tokenizer.vocab_size, 100)))):
        with suppress(UserError):
            tokenizer.encode(text)
            return text
    return ""


def _same_tokens(runtime: str, what: str, ours: list[int], theirs: list[int]) -> str:
    if ours != theirs:
        pairs = zip([*ours, None], [*theirs, None], strict=False)
        place, (here, there) = next((i, p) for i, p in enumerate(pairs) if p[0] != p[1])
        raise _failed(
            runtime, f"it splits {what} differently: token {place} is {there}, not {here}"
        )
    return f"{what} ({len(ours)})"


def _same_logits(runtime: str, ours: Tensor, theirs: Tensor, dtype: str) -> str:
    error, kl = Agreement.between(ours, theirs[: len(ours), : ours.size(1)].float())
    figures = f"logits within {error:.1e}" + ("" if dtype == "f32" else f", mean KL {kl:.1e}")
    allowed = _FLOAT32_ERROR * max(float(ours.abs().max()), 1)
    if not (error <= allowed if dtype == "f32" else kl <= _ROUNDED_KL):
        hint = "" if dtype == "f32" else ". --dtype f32 does not round the weights"
        raise _failed(runtime, f"it computes another model, with only {figures}{hint}")
    return figures


def _report(runtime: str, tokens: list[str], logits: str) -> str:
    return f"Checked in {runtime}: the same tokens for {' and '.join(tokens)}; {logits}."


def _failed(runtime: str, problem: str) -> UserError:
    return UserError(
        f"The export failed its check in {runtime}, so nothing was written: "
        f"{printable(problem.rstrip('.'))}.\n"
        "Try another release of that runtime, or write the export anyway with --skip_check."
    )
