"""Hard texts, and sentencepiece models trained on them."""

import io
import random
import struct
import unicodedata
from functools import cache

import sentencepiece

SYMBOLS = ["[INST]", "[/INST]", "<<SYS>>", "<</SYS>>"]
SENTENCES = [
    "The grey wolf sleeps by the lake, and the fox doesn't.",
    "Harmaa susi nukkuu järvellä. Äiti söi yöllä päärynöitä.",
    "Où est la bibliothèque? Ça coûte 3,50 € à Noël. Straße, İstanbul, ǅ",
    "Tiếng Việt có nhiều dấu: người, được, ệ, ở",
    "Съешь же ещё этих мягких булок. Їжак й ґанок",
    "Ἐν ἀρχῇ ἦν ὁ λόγος, καὶ ΐ ᾷ",
    "东京的天气很好。 がぎぐ パピプ ｶﾞｷﾞ ﾊﾟ ｆｕｌｌ　ｗｉｄｔｈ ㍿",
    "안녕하세요 한국어 닭 ㄱㅏ ㅎㅏㄴ",
    "مُحَمَّدٌ أَهْلاً آمِين ﷺ می‌خواهم שָׁלוֹם",
    "नमस्ते क़िला ऩ বোন கொடு สวัสดี น้ำ ກຳ བོད ཀཱི",
    "def f(x):\n\tif x >= 10 and y != '\\n':\r\n        return {a: [1, 2.5e-3]}  # ok",
    "👩‍👩‍👧 👍🏽 🇫🇮 ❤️ 1️⃣ ™️ ﬁne ½ x² Ω Å … ª ≠ ≯",
]
ODDITIES = [
    " ",
    "  ",
    "    ",
    "\t",
    "\n",
    "\r\n",
    "\n\n",
    "\u00a0",
    "\u2003",
    "\u3000",
    "\u200b",
    "\ufeff",
    "▁",
]
ODDITIES += [
    "\x01",
    "\x7f",
    "\u00ad",
    "\ufffd",
    "\u0301",
    "\u0323",
    "\u0302",
    "\u0338",
    "\u3099",
    "\u200d",
    "\u11a8",
]
ODDITIES += ["\U00011935\U00011930", "\U00011099\U000110ba", "<0x41>", "[INST", "#version", *SYMBOLS]

_BPE = {"model_type": "bpe", "byte_fallback": True, "vocab_size": 1200, "character_coverage": 0.995}
_PLAIN = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
KINDS = {
    "llama": _BPE | _PLAIN | {"split_digits": True, "allow_whitespace_only_pieces": True},
    "ahma": _BPE | {"user_defined_symbols": SYMBOLS},
    "nfkc": _BPE | {"normalization_rule_name": "nfkc", "remove_extra_whitespaces": False},
    "case_folding": _BPE | {"normalization_rule_name": "nmt_nfkc_cf"},
    "newline_symbol": _BPE | {"user_defined_symbols": ["\n", "\n\n", "\t", "[INST]"]},
    "no_dummy_prefix": _BPE | _PLAIN | {"add_dummy_prefix": False},
    "ahma_no_dummy_prefix": _BPE | {"add_dummy_prefix": False, "user_defined_symbols": SYMBOLS},
    "no_byte_fallback": _BPE | {"byte_fallback": False},
    "across_words": _BPE | _PLAIN | {"split_by_whitespace": False, "split_by_unicode_script": False},
    "other_ids": _BPE | _PLAIN | {"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3},
}


def hard_texts(count, seed=0):
    rng = random.Random(seed)

    def fragment():
        kind = rng.random()
        if kind < 0.35:
            return rng.choice(ODDITIES)
        if kind < 0.42:
            return chr(rng.choice([rng.randrange(1, 0x3400), rng.randrange(0xFE00, 0x1FB00)]))
        sentence = unicodedata.normalize(rng.choice(["NFC", "NFD"]), rng.choice(SENTENCES))
        sentence = rng.choice([sentence, rng.choice(SENTENCES)])
        start = rng.randrange(len(sentence))
        return sentence[start : start + rng.randint(1, 30)]

    texts = ["", *ODDITIES, *SENTENCES]
    return texts + ["".join(fragment() for _ in range(rng.randint(1, 8))) for _ in range(count - len(texts))]


@cache
def train(kind, **changes):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(hard_texts(1500, seed=1)),
        model_writer=model,
        minloglevel=2,
        num_threads=1,
        **KINDS[kind] | changes,
    )
    return model.getvalue()


def model_of(texts):
    """A plain BPE model of these pieces, written as protobuf would."""

    def field(number, content):
        length = (
            bytes([len(content)])
            if len(content) < 128
            else bytes([len(content) % 128 + 128, len(content) // 128])
        )
        return bytes([number << 3 | 2]) + length + content

    pieces = [("<unk>", 2), ("<s>", 3), ("</s>", 3), *((text, 1) for text in texts)]
    body = b"".join(
        field(1, field(1, text.encode()) + b"\x15" + struct.pack("<f", -rank) + bytes([0x18, kind]))
        for rank, (text, kind) in enumerate(pieces)
    )
    return body + field(2, b"\x18\x02") + field(3, field(1, b"identity") + b"\x20\x00")


def many_pieces(count):
    """With about as many bytes and merges for each piece as real models have."""
    rng, pieces = random.Random(0), list("▁abcdefghijklmnopqrstuvwxyz")
    known = set(pieces)
    while len(pieces) < count - 3:
        text = rng.choice(pieces) + pieces[int(rng.random() ** 12 * len(pieces))]
        if len(text) <= 10 and text not in known:
            known.add(text)
            pieces.append(text)
    return pieces
