"""Our tokenizer as transformers reads one."""

import json

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, processors

from lilm_lightning.data import Tokenizer
from lilm_lightning.data.tokens.published import EOT_TOKEN
from lilm_lightning.data.tokens.tokenizer import HuggingFaceTokenizer


def tokenizer_files(tokenizer: Tokenizer, max_length: int) -> dict[str, str]:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        backend = tokenizers.Tokenizer.from_str(tokenizer._encoder.to_str())
    else:
        backend = _of_bytes()
    eot = backend.id_to_token(tokenizer.eot_id)
    # A text starts after an end of text, as the documents did in training.
    backend.post_processor = processors.TemplateProcessing(
        single="start $A",
        pair="start $A start $B",
        special_tokens=[{"id": "start", "ids": [tokenizer.eot_id], "tokens": [eot]}],
    )
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": eot,
        "eos_token": eot,
        "pad_token": eot,
        "padding_side": "left",
        "split_special_tokens": True,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        "model_max_length": max_length,
    }
    return {
        "tokenizer.json": backend.to_str(),
        "tokenizer_config.json": json.dumps(config, indent=2) + "\n",
    }


def _of_bytes() -> tokenizers.Tokenizer:
    # ByteLevel spells a printable byte as itself, and the others, in order, from U+0100 on.
    alphabet = set(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = map(chr, range(256, 512))
    vocabulary = {chr(i) if chr(i) in alphabet else next(stand_ins): i for i in range(256)}
    backend = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([EOT_TOKEN])
    return backend
