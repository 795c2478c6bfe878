"""Run in any environment: the ids that the tokenizers library alone gives, for each folder."""

import json
import sys

import tokenizers


def ids_of(folder, texts):
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    encoder = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return [[int(id) for id in encoder.encode(text).ids] for text in texts]


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(
        json.dumps(
            {"version": tokenizers.__version__} | {folder: ids_of(folder, given) for folder in sys.argv[1:]}
        )
    )
