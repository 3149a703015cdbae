"""What an MLflow model runs. It is copied into the model, and needs only torch and transformers."""

import json
import threading
from functools import partial
from typing import Any

import tokenizers
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Continuer:
    def __init__(self, folder: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
        self._encoder = _without_control_tokens(self._tokenizer.backend_tokenizer)
        self._has_byte_fallback = "<0x80>" in self._tokenizer.get_vocab()
        model: Any = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        self._model = model.to("cuda" if torch.cuda.is_available() else "cpu")
        # A server answers in threads, and transformers draws from the global random state.
        self._lock = threading.Lock()

    def predict(self, model_input: Any, params: dict[str, Any]) -> list[str]:
        """MLflow gives a frame of one column, and every parameter of the signature."""
        with self._lock:
            return [self._continue(prompt, **params) for prompt in model_input.iloc[:, 0]]

    def _continue(
        self,
        prompt: str,
        max_new_tokens: int,
        temperature: float,
        top_k: int,
        top_p: float,
        seed: int,
    ) -> str:
        tokens = torch.tensor([self._encoder.encode(prompt).ids], device=self._model.device)
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        length, limit = inputs["input_ids"].size(1) - 1, self._model.config.max_seq_len
        count = max_new_tokens or min(256, limit - length)
        if not 1 <= count <= limit - length:
            raise ValueError(
                f"The model's max_seq_len of {limit} leaves room for {max(limit - length, 0)} "
                "tokens after this prompt. Shorten it, or change max_new_tokens."
            )
        sampling = {"temperature": float(temperature), "top_k": int(top_k), "top_p": float(top_p)}
        with torch.random.fork_rng(enabled=seed >= 0):
            if seed >= 0:
                torch.manual_seed(seed)
            (ids,) = self._model.generate(
                **inputs,
                max_new_tokens=int(count),
                **(sampling if temperature else {"do_sample": False}),
            )
        return self._text(ids[: length + 1].tolist(), ids[length + 1 :].tolist())

    def _text(self, prompt: list[int], new: list[int]) -> str:
        decode = partial(self._tokenizer.decode, skip_special_tokens=True)
        if self._has_byte_fallback:
            # There, an incomplete character garbles the whole ones in front of it.
            ends = range(len(new), max(len(new) - 4, -1), -1)
            new = next((new[:end] for end in ends if decode(new[:end])[-1:] != "\ufffd"), new)
        before, after = decode(prompt), decode(prompt + new)
        text = after[len(before) :] if after.startswith(before) else decode(new)
        return str(text.rstrip("\ufffd"))


def _without_control_tokens(backend: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """A copy for prompts, in which the spelling of a special token stays text."""
    spec = json.loads(backend.to_str())
    if (model := spec["model"])["type"] == "Unigram":  # It would find them in its vocabulary.
        hidden = {t["content"]: f"\0{t['id']}\0" for t in spec["added_tokens"] if t["special"]}
        model["vocab"] = [[hidden.get(text, text), score] for text, score in model["vocab"]]
        for token in spec["added_tokens"]:
            token["content"] = hidden.get(token["content"], token["content"])
    encoder = tokenizers.Tokenizer.from_str(json.dumps(spec))
    encoder.encode_special_tokens = True
    return encoder


def _load_pyfunc(folder: str) -> Continuer:
    return Continuer(folder)
