"""Prints, as JSON, what one release of transformers makes of each model folder that is named."""

import json
import sys

import torch
import transformers

TEXTS = ["The grey wolf sleeps.", " a  b\n", "<s>x</s> y", "[INST] järvellä [/INST]"]
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hei"}]


def model_of(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    with torch.no_grad():
        logits = model(torch.arange(5, 45)[None] * 7 % 200).logits[0, -1, :40].tolist()
    generation, config = model.generation_config.to_dict(), model.config.to_dict()
    return {
        "logits": logits,
        **{f"generation {key}": value for key, value in generation.items() if not key.startswith("_")},
        **{f"config {key}": value for key, value in config.items() if not key.startswith("_")},
    }


def tokenizer_of(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    templates = tokenizer.chat_template
    return {
        "ids": [tokenizer(text).input_ids for text in TEXTS],
        "chat": templates and tokenizer.apply_chat_template(CHAT, tokenize=False),
        "templates": templates,
        "roles": [tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id],
        "padding": [tokenizer.padding_side, tokenizer.model_max_length],
    }


def behaviour_of(folder):
    found = {}
    for probe in (model_of, tokenizer_of):
        try:
            found |= probe(folder)
        except Exception as error:
            found[f"{probe.__name__} fails"] = type(error).__name__
    return found


if __name__ == "__main__":
    print(json.dumps([behaviour_of(folder) for folder in sys.argv[1:]], default=str))
