"""Makes train.bin, val.bin and tokenizer.json for the race, from a folder of text files."""

import argparse
import random
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="A folder. Each .txt file is a document.")
    parser.add_argument("out", type=Path)
    parser.add_argument("--vocab-size", type=int, default=4096)
    parser.add_argument("--val-characters", type=int, default=400_000)
    options = parser.parse_args()

    train = [file.read_text(encoding="utf-8") for file in sorted(options.text.rglob("*.txt"))]
    random.Random(0).shuffle(train)
    val: list[str] = []
    while sum(map(len, val)) < options.val_characters:
        val.append(train.pop())

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=options.vocab_size,
        special_tokens=[END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(train, trainer)
    options.out.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(options.out / "tokenizer.json"))
    for name, documents in (("train", train), ("val", val)):
        end = tokenizer.token_to_id(END)
        ids = np.concatenate([[*each.ids, end] for each in tokenizer.encode_batch(documents)])
        ids.astype(np.uint16).tofile(options.out / f"{name}.bin")
        print(f"{name}.bin: {len(documents):,} documents, {len(ids):,} tokens")


if __name__ == "__main__":
    main()
