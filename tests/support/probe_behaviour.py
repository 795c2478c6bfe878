"""Run in any environment: all that a user sees of each folder's tokenizer, as answers to named questions."""

import json
import sys

import transformers

CHAT = [{"role": "user", "content": "The wolf ."}, {"role": "assistant", "content": " sleeps"}]


def questions(tokenizer, texts):
    def ids(*texts, **options):
        return tokenizer(*texts, **options)["input_ids"]

    def chat(name, **options):
        return tokenizer.apply_chat_template(CHAT, chat_template=name, return_dict=False, **options)

    for text in texts:
        yield f"ids: {text}", lambda text=text: ids(text)
        yield f"decoded: {text}", lambda text=text: tokenizer.decode(ids(text))
        yield f"plain: {text}", lambda text=text: tokenizer.decode(ids(text), skip_special_tokens=True)
    yield "pair", lambda: ids("The wolf", "sleeps")
    yield "padded", lambda: dict(tokenizer(["The", "The grey wolf sleeps"], padding=True))
    yield "truncated", lambda: ids("The grey wolf sleeps by the lake", truncation=True, max_length=4)
    yield "longest", lambda: len(ids("wolf " * 300, truncation=True))
    yield "size", lambda: len(tokenizer)
    yield "special", lambda: sorted(set(tokenizer.all_special_ids))
    added = tokenizer.added_tokens_decoder
    yield "added", lambda: {token.content: id for id, token in added.items()}
    yield "marked special", lambda: sorted(id for id, token in added.items() if token.special)
    for role in ("bos", "eos", "unk", "pad"):
        yield role, lambda role=role: getattr(tokenizer, f"{role}_token_id")
    for name in (None, "tool_use") if isinstance(tokenizer.chat_template, dict) else (None,):
        yield f"chat {name}", lambda name=name: chat(name, tokenize=False)
        yield f"chat ids {name}", lambda name=name: chat(name)


def answers(folder, texts):
    """None if it does not load. A question that it cannot answer is left out."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    except Exception:
        return None
    found = {}
    for question, ask in questions(tokenizer, texts):
        try:
            found[question] = ask()
        except Exception:
            continue
    return found


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(json.dumps({folder: answers(folder, given) for folder in sys.argv[1:]}))
