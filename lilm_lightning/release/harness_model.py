"""A trained model as lm-evaluation-harness asks for one."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release.generation import continuations, last
from lilm_lightning.release.likelihood import log_likelihoods
from lilm_lightning.release.trained import TrainedModel
from lilm_lightning.training.callbacks.samples import document_start


class HarnessModel(TemplateLM):  # type: ignore[misc]
    """Every text follows an end-of-text token, as the documents did in training."""

    def __init__(self, trained: TrainedModel, batch_size: int) -> None:
        super().__init__()
        self._trained = trained
        self._batch_size = batch_size

    @property
    def eot_token_id(self) -> int:
        return self._trained.tokenizer.eot_id

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is False:
            return self._trained.tokenizer.encode(string)
        return document_start(self._trained.tokenizer, string)

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> list[Any]:
        pairs = [
            self._encode_pair(context, text) if context else self._whole(text)
            for context, text in (request.args for request in requests)
        ]
        return self._loglikelihood_tokens([(None, *pair) for pair in pairs])

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        pairs = [(context, continuation) for _, context, continuation in requests]
        return log_likelihoods(self._trained, pairs, self._batch_size)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        pairs = [self._whole(request.args[0]) for request in requests]
        return [total for total, _ in log_likelihoods(self._trained, pairs, self._batch_size)]

    def _whole(self, text: str) -> tuple[list[int], list[int]]:
        return [self.eot_token_id], self._trained.tokenizer.encode(text)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        alike: defaultdict[Any, list[tuple[int, list[int]]]] = defaultdict(list)
        for index, request in enumerate(requests):
            prompt, *how = self._plan(*request.args)
            alike[tuple(how)].append((index, prompt))
        answers: dict[int, str] = {}
        with tqdm(total=len(requests), desc="Generating", disable=None, leave=False) as progress:
            for (count, sampling, stops), group in alike.items():
                group.sort(key=lambda entry: -len(entry[1]))
                for start in range(0, len(group), self._batch_size):
                    indexes, prompts = zip(*group[start : start + self._batch_size], strict=True)
                    # Repeatable, yet a task that asks twice gets two different answers.
                    seeded = replace(sampling, seed=indexes[0])
                    texts = last(continuations(self._trained, prompts, count, seeded, stops))
                    answers.update(zip(indexes, texts, strict=True))
                    progress.update(len(indexes))
        return [answers[index] for index in range(len(requests))]

    def _plan(
        self, context: str, asked: dict[str, Any]
    ) -> tuple[list[int], int, Sampling, tuple[str, ...]]:
        settings, room = normalize_gen_kwargs(asked), self._trained.seq_len + 1
        # Where both do not fit, the prompt loses its start, but keeps half of the room.
        wanted = max(settings["max_gen_toks"], 1)
        prompt = self.tok_encode(context)[-max(room - wanted, room // 2) :]
        temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
        sampling = Sampling(temperature, settings.get("top_k") or 0, settings.get("top_p") or 1.0)
        return prompt, min(wanted, room - len(prompt)), sampling, tuple(settings["until"])
