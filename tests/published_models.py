"""Tiny random models, as transformers itself saves them."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from tokenizers import decoders, models, pre_tokenizers, processors

SPECIAL = ["<|endoftext|>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
END_OF_TEXT, BOS, EOS, START_OF_TURN, END_OF_TURN = range(256, 261)
TOKENS = 261
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SHAPE = {
    "vocab_size": TOKENS,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
    "bos_token_id": END_OF_TEXT,
    "eos_token_id": END_OF_TEXT,
    "pad_token_id": None,
}
OWN_SHAPE = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 12},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}


def save_model(folder, kind="llama", dtype=torch.float32, shard="1GB", tokenizer=None, **settings):
    config = transformers.AutoConfig.for_model(kind, **SHAPE | OWN_SHAPE[kind] | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        # Far from the usual start, so that every weight tells, the norms' too.
        for weight in model.parameters():
            weight.normal_(float(weight.ndim == 1), 0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    save_tokenizer(folder, **tokenizer or {})
    return Path(folder)


def save_tokenizer(folder, adds_start=False, eos="<|endoftext|>", template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL)
    if adds_start:
        backend.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", BOS)]
        )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token=eos, chat_template=template
    ).save_pretrained(folder)


def their_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def edit_json(path, without=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in content.items() if k not in without}))
