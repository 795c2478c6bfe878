"""From gathered files to a tokenizer that gives the same ids in every release of transformers.

A tokenizer.json is carried over. A sentencepiece model without one gets one, since transformers' own
conversion gives other ids. Files change only where they must.
"""

from __future__ import annotations

import re
from typing import Any

from streamconv.errors import InputError
from streamconv.memory import Budget
from streamconv.tokenizer import folder as names
from streamconv.tokenizer import from_spm
from streamconv.tokenizer.chat_template import Templates, templates_in
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.folder import TokenizerFolder, gather
from streamconv.tokenizer.from_spm import TOKENIZER_CLASS, post_processor
from streamconv.tokenizer.spm_model import Kind, load_processor, parse_spm_model
from streamconv.tokenizer.turns import END_TOKENS
from streamconv.tokenizer.vocabulary import LongList, read_ids, read_tokenizer_json

# In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# For a tokenizer whose config leaves them to its class.
_USUAL_TOKENS = {
    "bos_token": ("<|begin_of_text|>", "<bos>", "<s>", "<|endoftext|>"),
    "eos_token": ("<|end_of_text|>", "<eos>", "</s>", "<|endoftext|>"),
    "unk_token": ("<unk>",),
}
# transformers 5 rebuilds these from the vocabulary alone, and ignores the rest of tokenizer.json.
_LLAMA_CLASSES = ("LlamaTokenizer", "LlamaTokenizerFast")
_SPM_CLASSES = re.compile(r"((Code)?Llama|Gemma|PreTrained)Tokenizer(Fast)?|TokenizersBackend")
_FOR_EVERY_CLASS = {
    "clean_up_tokenization_spaces": False,
    "model_input_names": ["input_ids", "attention_mask"],
}


def load_tokenizer(location: str, budget: Budget, stays: bool = False) -> Tokenizer:
    """One that `stays` where it is keeps its class, as its files are not ours to change."""
    return assemble(gather(location, budget), stays)


def assemble(found: TokenizerFolder, stays: bool) -> Tokenizer:
    try:
        return _assemble(found, stays)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        reason = error if type(error) is ValueError else "a token or an option in it is missing or malformed"
        raise InputError(f"{found.name} is not a sound Hugging Face tokenizer: {reason}") from None


def _text_of(token: Any) -> str | None:
    text = token["content"] if isinstance(token, dict) else token
    if not isinstance(text, (str, type(None))):
        raise TypeError
    return text


def _stated_config(found: TokenizerFolder) -> dict[str, Any]:
    config, special = found.document(names.TOKENIZER_CONFIG), found.document(names.SPECIAL_TOKENS_MAP)
    found.document(names.TEMPLATE_JSON)
    for key in ("auto_map", "fast_tokenizer_files"):
        if config.get(key):
            raise InputError(
                f"the {names.TOKENIZER_CONFIG} of {found.name} has {key}, which points to files that "
                "streamconv cannot check or carry. Give a folder without it"
            )
    length = config.get("model_max_length")
    if length is not None and not (isinstance(length, (int, float)) and length > 0):
        raise ValueError("its model_max_length must be a positive number, without quotes")
    # transformers reads the map of special tokens only for configs that do not list added tokens.
    stated = config if "added_tokens_decoder" in config else config | special
    return stated | {
        role: _text_of(stated[role]) if stated is not config else stated[role]
        for role in _ROLES
        if role in stated
    }


def _added_tokens(found: TokenizerFolder, config: dict[str, Any]) -> dict[int, dict[str, Any]]:
    if "added_tokens_decoder" in config:
        added = {int(id): dict(token) for id, token in config["added_tokens_decoder"].items()}
    else:
        added = {id: {"content": text} for text, id in found.document(names.ADDED_TOKENS).items()}
    if not all(type(id) is int and id >= 0 and _text_of(token) for id, token in added.items()):
        raise TypeError
    return added


def _assemble(found: TokenizerFolder, stays: bool) -> Tokenizer:
    stated = _stated_config(found)
    # EasyLM's own script writes "" for the special tokens.
    config = {key: value for key, value in stated.items() if key not in _ROLES or _text_of(value) != ""}
    added, contents = _added_tokens(found, config), dict(found.contents)
    kind = config.get("tokenizer_class")

    if names.TOKENIZER_JSON in contents:
        tokenizer_json = read_tokenizer_json(
            contents[names.TOKENIZER_JSON], f"tokenizer.json of {found.name}", found.budget
        )
        ids = tokenizer_json.ids
        added = {token["id"]: token for token in tokenizer_json.outline.get("added_tokens") or ()} | added
        if names.SPM_MODEL in contents and not names.TIKTOKEN.match(contents[names.SPM_MODEL]):
            found.budget.require(20 * len(contents[names.SPM_MODEL]), "this sentencepiece model")
            load_processor(contents[names.SPM_MODEL], f"{names.SPM_MODEL} of {found.name}")
        if not (stays and names.TOKENIZER_CONFIG in contents) and kind in (None, *_LLAMA_CLASSES):
            usual = {role: text for role in _USUAL_TOKENS if (text := _usual(role, ids, added))}
            left = {"padding_side": "left"} if kind else {}
            config = {**usual, **left, **_FOR_EVERY_CLASS, **config, "tokenizer_class": TOKENIZER_CLASS}
            # That class puts these flags into the tokenizer as it loads, and ours does not.
            if kind and ("add_bos_token" in config or "add_eos_token" in config):
                ends = post_processor(config, ids | {token["content"]: id for id, token in added.items()})
                if ends != tokenizer_json.outline.get("post_processor"):
                    found.budget.require(3 * len(tokenizer_json.content), "rewriting tokenizer.json")
                    contents[names.TOKENIZER_JSON] = tokenizer_json.with_outline(
                        tokenizer_json.outline | {"post_processor": ends}
                    )
    elif names.SPM_MODEL in contents:
        if kind and not _SPM_CLASSES.fullmatch(kind):
            raise InputError(
                f"{found.name} is a {kind[:80]}, which only transformers can run; give its tokenizer.json"
            )
        name = found.name if len(contents) == 1 else f"{names.SPM_MODEL} of {found.name}"
        model = parse_spm_model(contents[names.SPM_MODEL], name, found.budget)
        load_processor(contents[names.SPM_MODEL], name)
        config |= {"padding_side": config.get("padding_side", "left")} if kind else {}
        config |= {role: _text_of(config[role]) for role in _ROLES if role in config}
        # Only the tokens that have a part to play, as the whole vocabulary would take megabytes.
        named = {
            *_named_tokens(config),
            *END_TOKENS,
            *model.texts(Kind.UNKNOWN, Kind.CONTROL),
            model.pieces[-1],
        }
        ids = {text: id for id, text in enumerate(model.pieces) if text in named}
        _add_missing(config, ids, added)
        contents[names.TOKENIZER_JSON], config, added = from_spm.convert(
            model, config, added, name, found.budget
        )
        contents.pop(names.ADDED_TOKENS, None)
    elif {names.VOCAB, names.MERGES} <= contents.keys():
        ids = read_ids(LongList(contents[names.VOCAB], contents[names.VOCAB].index(b"{")), found.budget)
        config = {"tokenizer_class": "GPT2Tokenizer", **config}
    else:
        raise InputError(
            f"{found.name} holds no {names.TOKENIZER_JSON}, {names.SPM_MODEL}, or {names.VOCAB} with "
            f"{names.MERGES}"
        )

    _add_missing(config, ids, added)
    ids |= {token["content"]: id for id, token in added.items()}
    if not all(type(id) is int and id >= 0 for id in added):
        raise TypeError
    texts = {role: _text_of(config[role]) if role in config else _usual(role, ids, {}) for role in _ROLES}
    roles = {
        role: None if text is None else ids[text] for role, text in texts.items() if text or role in config
    }
    special = {token["content"]: id for id, token in added.items() if token.get("special")}
    special |= {text: ids[text] for text in _named_tokens(config) + list(filter(None, texts.values()))}
    special |= {text: ids[text] for text in END_TOKENS if text in ids}
    # The configs beside a tokenizer that stays are the old model's, and may predate it.
    listed = [
        id
        for value in found.end_tokens
        for id in (value if isinstance(value, list) else [value])
        if type(id) is int and (not stays or id in special.values())
    ]
    templates = _templates(found, config)
    tokenizer = Tokenizer(
        found.name, max(ids.values()) + 1, roles, special, listed, templates, contents, config, found.inputs
    )
    if found.named_templates and not stays:
        return tokenizer.with_templates(templates)
    return tokenizer if config == stated and names.TOKENIZER_CONFIG in contents else tokenizer.with_config()


def _usual(role: str, ids: dict[str, int], added: dict[int, dict[str, Any]]) -> str | None:
    texts = {token["content"] for token in added.values()}
    return next((text for text in _USUAL_TOKENS.get(role, ()) if text in ids or text in texts), None)


def _named_tokens(config: dict[str, Any]) -> list[str]:
    extra = config.get("additional_special_tokens") or config.get("extra_special_tokens") or []
    tokens = [*(config.get(role) for role in _ROLES), *(extra.values() if isinstance(extra, dict) else extra)]
    return list(filter(None, map(_text_of, tokens)))


def _add_missing(config: dict[str, Any], ids: dict[str, int], added: dict[int, dict[str, Any]]) -> None:
    """transformers appends a special token that the vocabulary lacks."""
    known = {token["content"]: id for id, token in added.items()}
    for text in _named_tokens(config):
        if (
            text in (_text_of(config.get("bos_token")), _text_of(config.get("eos_token")))
            and text not in ids
            and text not in known
        ):
            raise ValueError(f"its vocabulary lacks {text[:80]!r}, which it names as BOS or EOS")
        if text not in known:
            known[text] = ids[text] if text in ids else max(max(ids.values()), *added, 0) + 1
        added[known[text]] = {**added.get(known[text], {}), "content": text, "special": True}


def _templates(found: TokenizerFolder, config: dict[str, Any]) -> Templates:
    """As in transformers, template files win over the config."""
    own = found.contents.get(names.TEMPLATE)
    in_files = ({} if own is None else {"default": own.decode()}) | found.named_templates
    if in_files or not config.get("chat_template"):
        return in_files
    return templates_in(config["chat_template"], found.name)
