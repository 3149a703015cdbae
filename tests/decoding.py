"""Decoding with no cache and no batch, to hold the real thing to."""

import torch


@torch.no_grad()
def greedy(model, prompt, count, vocab_size=None):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids]))[0, -1, :vocab_size].argmax()))
    return ids[len(prompt) :]


@torch.no_grad()
def assert_log_probs_match(model, prompts, completions, temperature=1.0, tolerance=1e-4):
    for prompt, new in zip(prompts, completions, strict=True):
        ids = torch.tensor([*prompt, *new.tokens], device=model.head.weight.device)
        logits = model(ids[None, :-1])[0, len(prompt) - 1 :].float() / temperature
        expected = logits.log_softmax(-1).gather(1, ids[len(prompt) :, None])[:, 0].cpu()
        torch.testing.assert_close(torch.tensor(new.log_probs), expected, atol=tolerance, rtol=0)


def count_reads(model):
    """The shape of the ids in each forward pass from now on."""
    shapes = []
    model.register_forward_pre_hook(lambda _, inputs: shapes.append(tuple(inputs[0].shape)))
    return shapes
