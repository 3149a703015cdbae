"""Sampled answers of unequal length from SmolLM2-135M-Instruct, beside transformers' `generate`.

    python benchmarks/decode.py
    python benchmarks/decode.py --offline --device cuda --dtype bfloat16

Both get the same token ids, dtype and sampling settings, which are transformers' defaults. The time
includes reading the prompts. Each draws its own answers, so they are compared by answer tokens a
second. `--offline` needs no network: it takes random weights of the same shape, random prompts
behind a shared start, and ends each answer at a length that is drawn beforehand.

On CUDA the graph is timed too. Each of lilm's results is checked against a plain forward pass.
"""

import argparse
import random
import statistics
import sys
import time
from functools import partial
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from lilm_lightning.data.tokens.chat_format import format_of
from lilm_lightning.hardware import device_name
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.decoding import Completion, generate
from lilm_lightning.model.sampling import Sampling
from lilm_lightning.release import TrainedModel

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
TARGET = 2.0
TOPICS = ("a heron", "the Moon", "a compiler", "bread", "a violin", "inflation", "ice", "chess")
REQUESTS = (
    "What is {}?",
    "Describe {} in one sentence.",
    "Give three facts about {}.",
    "Write a short poem about {}.",
    "Suggest a title for a book about {}.",
    "Explain {} to a child of six who has never heard of it, and keep it simple.",
    "Correct the grammar of this sentence: Yesterday me and him was talking about {} for hours.",
    "Write a polite email that asks a colleague to give a short talk about {} next Tuesday.",
)


class Task(NamedTuple):
    ours: LilmModel
    theirs: torch.nn.Module
    prompts: list[list[int]]
    limits: list[int]
    stop_ids: list[int]


def real_task(answers: int, most: int) -> Task:
    trained = TrainedModel.load(NAME, device="cpu")
    questions = [request.format(topic) for topic in TOPICS for request in REQUESTS]
    ask = format_of(trained.tokenizer).prompt
    prompts = [ask(questions[index % len(questions)]) for index in range(answers)]
    theirs = AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    return Task(trained.model, theirs, prompts, [most] * answers, list(trained.tokenizer.stop_ids))


def offline_task(answers: int, most: int) -> Task:
    config = LilmConfig(
        n_layer=30,
        n_conv_layers=0,
        n_embd=576,
        intermediate_size=1536,
        n_head=9,
        kv_heads=3,
        tie_embeddings=True,
    )
    same_shape = LlamaConfig(
        vocab_size=config.vocab_size,
        num_hidden_layers=config.n_layer,
        hidden_size=config.n_embd,
        intermediate_size=config.intermediate_size,
        num_attention_heads=config.n_head,
        num_key_value_heads=config.kv_heads,
        tie_word_embeddings=True,
    )
    draw, tokens = random.Random(0), range(config.vocab_size)
    # As long as SmolLM2's system message, and as the requests above.
    shared = draw.choices(tokens, k=24)
    prompts = [shared + draw.choices(tokens, k=draw.randint(10, 28)) for _ in range(answers)]
    limits = [draw.randint(1, most) for _ in prompts]
    return Task(
        LilmModel(config), AutoModelForCausalLM.from_config(same_shape), prompts, limits, []
    )


def with_lilm(task: Task, sampling: Sampling, cuda_graph: bool = False) -> list[Completion]:
    options = {"stop_ids": task.stop_ids, "batch_size": len(task.prompts), "cuda_graph": cuda_graph}
    return generate(task.ours, task.prompts, task.limits, sampling, **options)


def with_transformers(task: Task, sampling: Sampling) -> list[Completion]:
    longest = max(map(len, task.prompts))
    padded = [[-1] * (longest - len(prompt)) + prompt for prompt in task.prompts]
    ids = torch.tensor(padded, device=task.theirs.device)
    torch.manual_seed(sampling.seed)
    written = task.theirs.generate(
        input_ids=ids.clamp(min=0),
        attention_mask=(ids >= 0).long(),
        max_new_tokens=max(task.limits),
        do_sample=True,
        temperature=sampling.temperature,
        top_k=sampling.top_k,
        top_p=sampling.top_p,
        eos_token_id=task.stop_ids or None,
        pad_token_id=0,
    )
    completions = []
    for tokens, limit in zip(written[:, longest:].tolist(), task.limits, strict=True):
        ends = (count for count, token in enumerate(tokens, 1) if token in task.stop_ids)
        completions.append(Completion(tokens[: next(ends, limit)]))
    return completions


@torch.no_grad()
def log_prob_error(task: Task, completions: list[Completion], temperature: float) -> float:
    """How far the reported log-probabilities are from a plain pass, on average, in eight rows."""
    errors, device = [], task.ours.head.weight.device
    for prompt, new in list(zip(task.prompts, completions, strict=True))[:8]:
        ids = torch.tensor(prompt + new.tokens, device=device)
        logits = task.ours(ids[None, :-1])[0, len(prompt) - 1 :].float() / temperature
        expected = logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0]
        errors += (expected.cpu() - torch.tensor(new.log_probs)).abs().tolist()
    return statistics.mean(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--offline", action="store_true")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--answers", type=int, default=64)
    parser.add_argument("--max-new-tokens", type=int, default=96)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=50)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--static", action="store_true", help="The graph's step, even on a CPU.")
    options = parser.parse_args()

    torch.manual_seed(0)
    # It builds a plan for each new length, which would slow transformers. lilm never uses it.
    torch.backends.cuda.enable_cudnn_sdp(False)
    task = (offline_task if options.offline else real_task)(options.answers, options.max_new_tokens)
    for model in task.ours, task.theirs:
        model.to(options.device, getattr(torch, options.dtype)).eval()
    contenders = {"transformers": with_transformers, "lilm": with_lilm}
    if options.device.type == "cuda" or options.static:
        contenders["lilm, cuda_graph"] = partial(with_lilm, cuda_graph=True)

    threads, kind = torch.get_num_threads(), "random weights" if options.offline else NAME
    print(f"{device_name(options.device)}, {threads} threads, {options.dtype}, {kind}\n")
    print("| | answer tokens | shortest, median, longest | seconds | tokens/s | ratio | error |")
    print("| --- | ---: | ---: | ---: | ---: | ---: | ---: |", flush=True)
    settings = partial(Sampling, options.temperature, options.top_k, options.top_p)
    speeds, errors = {}, {}
    for name, write in contenders.items():
        few = task.prompts[:4]
        write(task._replace(prompts=few, limits=[4] * len(few)), settings(0))  # To warm up.
        lengths, start = [], time.perf_counter()
        for seed in range(options.rounds):
            completions = write(task, settings(seed))
            lengths += [len(completion.tokens) for completion in completions]
        seconds = time.perf_counter() - start
        speeds[name] = sum(lengths) / seconds
        if name != "transformers":
            errors[name] = log_prob_error(task, completions, options.temperature)
        spread = f"{min(lengths)}, {statistics.median(lengths):.0f}, {max(lengths)}"
        cells = name, f"{sum(lengths):,}", spread, f"{seconds:.2f}", f"{speeds[name]:,.0f}"
        ratio = f"{speeds[name] / speeds['transformers']:.2f}"
        error = f"{errors[name]:.1e}" if name in errors else ""
        print(f"| {' | '.join((*cells, ratio, error))} |", flush=True)

    print()
    for name in errors:
        is_met = speeds[name] >= TARGET * speeds["transformers"]
        print(f"{name}: the target of {TARGET} times is {'met' if is_met else 'missed'}.")
    tolerance = 1e-4 if options.dtype == "float32" else 0.1
    if wrong := [name for name, error in errors.items() if not error < tolerance]:
        sys.exit(f"The log-probabilities of {' and '.join(wrong)} are wrong.")


if __name__ == "__main__":
    main()
