"""Decoding speed at full size, beside transformers' LFM2 of the same width and depth.

    python benchmarks/decode_one.py

Each contender reads the same context and then decodes greedily, one sequence, with its own cache.
Only the decoding is timed. The weights are random, which makes no difference to the speed.
"""

import argparse
import statistics
import time
from collections.abc import Iterator

import torch
from transformers import Lfm2Config, Lfm2ForCausalLM

from lilm_lightning.hardware import device_name
from lilm_lightning.model import LilmConfig, LilmModel
from lilm_lightning.model.decoding import TokenRow, decode
from lilm_lightning.model.sampling import Sampling

TARGET = 1.2


def lfm2_like(config: LilmConfig) -> Lfm2ForCausalLM:
    kinds = [kind.replace("attention", "full_attention") for kind in config.layer_kinds]
    settings = Lfm2Config(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        intermediate_size=config.intermediate_size,
        block_auto_adjust_ff_dim=False,
        num_hidden_layers=config.n_layer,
        num_attention_heads=config.n_head,
        num_key_value_heads=config.kv_heads,
        conv_L_cache=config.kernel_size,
        layer_types=kinds,
        tie_word_embeddings=False,
    )
    return Lfm2ForCausalLM(settings)


@torch.inference_mode()
def lfm2_tokens(model: Lfm2ForCausalLM, prompt: list[int]) -> Iterator[list[int]]:
    """A bare loop, which spares LFM2 the bookkeeping of `generate`."""
    ids, cache = torch.tensor([prompt], device=model.device), None
    while True:
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        ids, cache = output.logits.argmax(-1), output.cache
        yield ids[:, 0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=8, help="Turns for each contender.")
    parser.add_argument("--tokens", type=int, default=16, help="Tokens in a turn.")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    options = parser.parse_args()

    torch.manual_seed(0)
    config, place = LilmConfig(), (options.device, getattr(torch, options.dtype))
    models = {"lilm": LilmModel(config), "LFM2": lfm2_like(config)}
    for model in models.values():
        model.to(*place).eval()
    prompt = torch.randint(config.vocab_size, (options.context,)).tolist()
    row = TokenRow(list(prompt), room=3 + options.rounds * options.tokens)
    streams = {
        "lilm": decode(models["lilm"], [row], Sampling(temperature=0)),
        "LFM2": lfm2_tokens(models["LFM2"], prompt),
    }
    for stream in streams.values():
        for _ in range(3):  # The context, and two tokens to warm up.
            next(stream)

    speeds = {name: [] for name in streams}
    for _ in range(options.rounds):
        for name, stream in streams.items():
            start = time.perf_counter()
            for _ in range(options.tokens):
                next(stream)
            speeds[name].append(options.tokens / (time.perf_counter() - start))

    threads = torch.get_num_threads()
    print(f"{device_name(options.device)}, {threads} threads, {options.dtype}")
    print(f"{options.context} tokens of context, then {options.rounds} turns of {options.tokens}")
    for name, rates in speeds.items():
        size = sum(parameter.numel() for parameter in models[name].parameters()) / 1e6
        print(f"{name}: {statistics.median(rates):6.1f} tokens/s, {size:.0f}M parameters")
    ratios = [ours / theirs for ours, theirs in zip(*speeds.values(), strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"lilm / LFM2: {ratio:.2f} (turns from {min(ratios):.2f} to {max(ratios):.2f}); "
        f"the target of {TARGET} is {'met' if ratio >= TARGET else 'missed'}"
    )


if __name__ == "__main__":
    main()
