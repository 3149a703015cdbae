"""What an MLflow model runs. It is copied in with what it imports, and needs no lilm_lightning."""

import json
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lilm_lightning.data.tokens.backend import without_control_tokens
from lilm_lightning.data.tokens.chat_export import template_of_export
from lilm_lightning.data.tokens.chat_format import Answer, format_of
from lilm_lightning.data.tokens.continuation import Continuation, token_limit


class Continuer:
    def __init__(self, folder: str) -> None:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        self._backend = tokenizer.backend_tokenizer
        self._encoder = without_control_tokens(tokenizers.Tokenizer.from_str(self.to_json()))
        roles = json.loads(Path(folder, "tokenizer_config.json").read_bytes()).get("lilm")
        self.chat = template_of_export(tokenizer.chat_template, roles) if roles else None
        model: Any = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        stops = model.generation_config.eos_token_id
        self.stop_ids: list[int] = stops if isinstance(stops, list) else [stops]
        unused = model.generation_config.suppress_tokens
        self._vocab_size = min(unused) if unused else model.config.vocab_size
        # A server answers in threads, and each batch takes its own memory.
        self._lock = threading.Lock()

    def predict(self, model_input: Any, params: dict[str, Any]) -> list[str]:
        """Answer each request. MLflow gives every parameter, and plain prompts as a column."""
        most, rows = params["max_new_tokens"], list[Continuation]()
        if self.chat is None:
            for text in model_input.iloc[:, 0]:
                prompt = self._encoder.encode(text).ids
                rows.append(Continuation(self, prompt, limit=self._limit(prompt, most)))
        else:
            for request in _conversations(_plain(model_input)):
                chat_format = format_of(self, request.get("chat_template_kwargs"))
                prompt = chat_format.prompt(request["messages"], request.get("tools"))
                # These are the names that OpenAI's clients have for it.
                own = request.get("max_completion_tokens") or request.get("max_tokens")
                rows.append(Answer(chat_format, prompt, limit=self._limit(prompt, own or most)))
        with self._lock:
            self._model.complete_rows(
                rows,
                self._vocab_size,
                temperature=float(params["temperature"]),
                top_k=int(params["top_k"]),
                top_p=float(params["top_p"]),
                seed=int(params["seed"]) if params["seed"] >= 0 else None,
            )
        return [row.text for row in rows]

    def _limit(self, prompt: list[int], max_new_tokens: int) -> int:
        return token_limit(prompt, int(max_new_tokens) or None, self._model.config.max_seq_len)

    def to_json(self) -> str:
        return str(self._backend.to_str())

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids))


def _plain(value: Any) -> Any:
    """Turn the arrays and frames that MLflow makes of a request back into lists."""
    if hasattr(value, "columns"):
        has_names = {"messages", "role"} & set(value.columns)
        rows = value.astype(object).where(value.notna(), None)
        value = rows.to_dict("records") if has_names else rows.iloc[:, 0]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value


def _conversations(given: Any) -> list[dict[str, Any]]:
    """List the requests, each given as a dict with `messages`, as messages or as a user's text."""
    is_one = not isinstance(given, list) or any(isinstance(m, dict) and "role" in m for m in given)
    requests = []
    for request in [given] if is_one else given:
        if isinstance(request, str | list):
            request = {"messages": request}
        if not isinstance(request, dict) or "messages" not in request:
            raise ValueError('Give {"messages": [{"role": "user", "content": "..."}]}.')
        requests.append(request)
    return requests


def _load_pyfunc(folder: str) -> Continuer:
    return Continuer(folder)
