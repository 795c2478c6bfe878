"""What the manual promises of a folder that has only a sentencepiece model, worked out by that library."""

import re

import sentencepiece
from sentencepiece import sentencepiece_model_pb2

SPACE = "\u2581"


class Promised:
    """`tokens` has the id of each added token by its text, and `special` the ids of the special ones."""

    def __init__(self, model, config, tokens, special, bos, eos):
        self.config, self.tokens, self.special = config, tokens, special
        self.before = [bos] if config.get("add_bos_token", True) else []
        self.after = [eos] if config.get("add_eos_token") else []
        self.has_prefix = config.get("add_prefix_space") is not False
        proto = sentencepiece_model_pb2.ModelProto.FromString(model)
        proto.normalizer_spec.add_dummy_prefix = self.has_prefix
        self.collapses_spaces = proto.normalizer_spec.remove_extra_whitespaces
        self.plain = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())
        self.matched = {
            text: id
            for text, id in tokens.items()
            if not (config.get("split_special_tokens") and id in special)
        }
        for text, id in sorted(tokens.items(), key=lambda item: item[1]):
            piece = proto.pieces[id] if id < len(proto.pieces) else proto.pieces.add(piece=text)
            if piece.type != piece.UNKNOWN:
                piece.type = piece.USER_DEFINED if text in self.matched else piece.CONTROL
        self.unknown = proto.pieces[0].piece
        if self.unknown in self.matched:  # A model must have an unknown piece, so another takes its place.
            proto.pieces[0].type = proto.pieces[0].USER_DEFINED
            proto.pieces.add(piece="<other>", type=proto.pieces[0].UNKNOWN)
        self.with_symbols = sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString())

    def encode(self, text):
        """A new text starts after each token. With "legacy": false, a token is like a user's symbol."""
        if self.has_prefix and self.config.get("legacy") is False:
            return self.with_symbols.encode(text)
        first, *rest = re.split(f"({'|'.join(map(re.escape, self.matched)) or '(?!)'})", text)
        ids = self.plain.encode(first)
        for token, following in zip(rest[::2], rest[1::2], strict=True):
            ids += [self.matched[token], *self.plain.encode(following.removeprefix(" " * self.has_prefix))]
        return ids

    def ids(self, text, most=None):
        ids = self.encode(text)
        if most is not None:
            room = min(len(ids), most - len(self.before + self.after))
            ids = ids[len(ids) - room :] if self.config.get("truncation_side") == "left" else ids[:room]
        return self.before + ids + self.after

    def decode(self, ids):
        """A token is shown as its text."""
        texts, content = {id: text for text, id in self.tokens.items()}, b""
        for id in ids:
            piece = texts.get(id) or self.plain.id_to_piece(id)
            content += bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.encode()
        text = content.decode().replace(SPACE, " ")
        return text.lstrip(" ") if self.collapses_spaces else text.removeprefix(" " * self.has_prefix)

    def padded(self, texts, pad, keys):
        rows = [self.ids(text) for text in texts]

        def filled(row, value):
            filling = [value] * (max(map(len, rows)) - len(row))
            return row + filling if self.config.get("padding_side") == "right" else filling + row

        found = {
            "input_ids": [filled(row, pad) for row in rows],
            "attention_mask": [filled([1] * len(row), 0) for row in rows],
            "token_type_ids": [filled([0] * len(row), 0) for row in rows],
        }
        return {key: found[key] for key in keys}

    def answer(self, question, source):
        """To a question of probe_behaviour.py. Where ids play no part, it is the source's."""
        kind, _, text = question.partition(": ")
        if kind == "ids":
            return self.ids(text)
        if kind in ("decoded", "plain"):
            return self.decode([id for id in self.ids(text) if kind == "decoded" or id not in self.special])
        if kind == "pair":
            return self.ids("The wolf") + self.ids("sleeps")
        if kind == "padded":
            return self.padded(["The", "The grey wolf sleeps"], source["pad"], source["padded"])
        if kind == "truncated":
            return self.ids("The grey wolf sleeps by the lake", most=4)
        if kind == "longest":
            return len(
                self.ids("wolf " * 300, self.config.get("model_max_length", self.config.get("max_len")))
            )
        if kind.startswith("chat ids"):
            return self.encode(source[kind.replace(" ids", "")])
        return self.tokens if kind == "added" else source[question]
