"""A tiny tokenizer of each family, set up as the well-known ones are."""

import json
from functools import cache

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from lilm_lightning.data.tokens.tokenizer import ByteTokenizer, HuggingFaceTokenizer

SENTENCES = ["the heron stood beside the lighthouse.", "a hero, a cat and the sea", "naïve tea"]
LOSSLESS = ["bytes", "byte-level", "byte-level-with-space", "byte-fallback"]
FAMILIES = [*LOSSLESS, "wordpiece", "unigram", "characters"]


@cache
def tokenizer_of(family):
    if family == "bytes":
        return ByteTokenizer()
    backend, eot = _train(family)
    backend.post_processor = processors.BertProcessing(*[(eot, backend.token_to_id(eot))] * 2)
    return HuggingFaceTokenizer(backend.to_str(), eot)


def _train(family):
    def learn(trainer, special, **settings):
        learner = trainer(special_tokens=special, show_progress=False, **settings)
        backend.train_from_iterator(SENTENCES * 20, learner)

    if family.startswith("byte-level"):
        backend = tokenizers.Tokenizer(models.BPE(dropout=0.5))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space="space" in family)
        backend.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
        learn(trainers.BpeTrainer, ["<|endoftext|>"], initial_alphabet=alphabet)
        return backend, "<|endoftext|>"
    if family == "wordpiece":
        backend = tokenizers.Tokenizer(models.WordPiece(unk_token="[UNK]"))
        backend.normalizer = normalizers.BertNormalizer()
        backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        backend.decoder = decoders.WordPiece()
        learn(trainers.WordPieceTrainer, ["[PAD]", "[UNK]", "[SEP]"])
        return backend, "[SEP]"
    if family == "characters":  # It has no token to spare, and drops what it does not know.
        backend = tokenizers.Tokenizer(models.BPE())
        backend.decoder = decoders.Fuse()
        learn(trainers.BpeTrainer, ["</s>"], vocab_size=1)
        return backend, "</s>"

    is_unigram = family == "unigram"
    backend = tokenizers.Tokenizer(models.Unigram() if is_unigram else models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    if is_unigram:
        learn(trainers.UnigramTrainer, ["<unk>", "</s>"], vocab_size=60, unk_token="<unk>")
        return backend, "</s>"
    learn(trainers.BpeTrainer, ["<unk>", "</s>"])
    spec = json.loads(backend.to_str())
    model, size = spec["model"], backend.get_vocab_size()
    model["vocab"] |= {f"<0x{byte:02X}>": size + byte for byte in range(256)}
    model |= {"byte_fallback": True, "unk_token": "<unk>"}
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec | {"pre_tokenizer": None}))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    joining = [decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), *joining])
    return backend, "</s>"
