"""What an MLflow model runs. It is copied into the model, and needs only torch and transformers."""

import threading
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


class Continuer:
    def __init__(self, folder: str) -> None:
        self._tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)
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
        inputs = self._tokenizer(prompt, return_tensors="pt", split_special_tokens=True)
        inputs = inputs.to(self._model.device)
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


def _load_pyfunc(folder: str) -> Continuer:
    return Continuer(folder)
