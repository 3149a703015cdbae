"""A forward and backward pass with and without document isolation, on the same rows."""

import argparse
import statistics
import time

import torch

from lilm_lightning.model import LilmConfig, LilmModel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in (("rows", 2), ("seq_len", 2048), ("document", 256), ("width", 512)):
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--bf16", action="store_true")
    options = parser.parse_args()
    torch.manual_seed(0)
    width, device = options.width, torch.device(options.device)
    sizes = {"n_embd": width, "n_head": width // 64, "kv_heads": max(width // 256, 1)}
    config = LilmConfig(256, 2, **sizes, intermediate_size=width * 43 // 16, n_conv_layers=1)
    config.max_seq_len, config.attn_dropout_p = options.seq_len, options.dropout
    model = LilmModel(config).to(device)
    ids = torch.randint(256, (options.rows, options.seq_len), device=device)
    labels = (torch.rand(ids.shape, device=device) < 1 / options.document).cumsum(1)
    times: dict[str, list[float]] = {"plain": [], "isolated": []}
    for _ in range(8):
        for name, documents in zip(times, (None, labels), strict=True):
            start = time.perf_counter()
            with torch.autocast(device.type, torch.bfloat16, enabled=options.bf16):
                loss = model(ids, documents=documents).float().square().mean()
            loss.backward()
            model.embedding.weight.grad.sum().item()  # Waits for a GPU.
            times[name].append(time.perf_counter() - start)
    for name, seconds in times.items():
        print(f"{name:10}{1000 * statistics.median(seconds[1:]):9.1f} ms")


if __name__ == "__main__":
    main()
