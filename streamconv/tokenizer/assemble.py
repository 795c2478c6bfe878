"""From gathered files to a tokenizer that gives the same ids in transformers 4 and 5.

A vocabulary comes in one of three forms, each with a function here. A tokenizer.json is carried over. A
sentencepiece model without one gets one, since transformers' own conversion gives other ids. GPT-2's
vocab.json and merges.txt are carried over. Files change only where they must.
"""

from __future__ import annotations

from dataclasses import dataclass

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.tokenizer import config as configs
from streamconv.tokenizer import folder as names
from streamconv.tokenizer import from_spm, memory_needs
from streamconv.tokenizer.chat_template import Templates, templates_in
from streamconv.tokenizer.config import (
    GENERIC_ALIASES,
    GENERIC_CLASS,
    LLAMA_CLASSES,
    AddedTokens,
    TokenizerConfig,
)
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.folder import TokenizerFolder, UnsupportedTokenizerError, gather
from streamconv.tokenizer.spm_model import is_tiktoken, load_processor, parse_spm_model
from streamconv.tokenizer.tokenizer_json import LongList, TokenizerJson, read_ids
from streamconv.tokenizer.turns import END_TOKENS
from streamconv.tokenizer.vocabulary import Vocabulary

# The classes that add nothing of their own to the ids of a sentencepiece model.
_SPM_CLASSES = (
    *LLAMA_CLASSES,
    *GENERIC_ALIASES,
    GENERIC_CLASS,
    "PreTrainedTokenizer",
    "CodeLlamaTokenizer",
    "CodeLlamaTokenizerFast",
    "GemmaTokenizer",
    "GemmaTokenizerFast",
)


@dataclass(frozen=True)
class _Assembled:
    """What each form of vocabulary is turned into."""

    vocabulary: Vocabulary
    added: AddedTokens
    config: TokenizerConfig
    contents: dict[str, bytes]


def load_tokenizer(location: str, budget: Budget, stays: bool = False) -> Tokenizer:
    """`stays` is true of a tokenizer that is already in OUTPUT. It keeps its class, as it is the user's."""
    return assemble(gather(location, budget), stays)


def assemble(found: TokenizerFolder, stays: bool) -> Tokenizer:
    try:
        if names.TOKENIZER_JSON in found.contents:
            parts = _from_tokenizer_json(found, stays)
        elif names.SPM_MODEL in found.contents:
            parts = _from_sentencepiece(found)
        elif names.VOCAB in found.contents and names.MERGES in found.contents:
            parts = _from_vocab_and_merges(found)
        else:
            raise InputError(
                f"{found.name} holds no {names.TOKENIZER_JSON}, {names.SPM_MODEL}, or {names.VOCAB} with "
                f"{names.MERGES}. Give the tokenizer that the model was trained with"
            )
        return _tokenizer_of(parts, found, stays)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        reason = error if type(error) is ValueError else "a token or an option in it is missing or malformed"
        raise InputError(
            f"{found.name} is not a sound Hugging Face tokenizer: {reason}. Download or save it again"
        ) from None


def _wanted_tokens(config: TokenizerConfig) -> set[str]:
    """The tokens whose ids we may need."""
    usual = (text for texts in configs.USUAL_TOKENS.values() for text in texts)
    return {*configs.named_tokens(config), *usual, *END_TOKENS}


def _from_tokenizer_json(found: TokenizerFolder, stays: bool) -> _Assembled:
    file = TokenizerJson(found.contents[names.TOKENIZER_JSON])
    spm_model = found.contents.get(names.SPM_MODEL)
    if spm_model and is_tiktoken(spm_model):
        spm_model = None
    found.require_memory(memory_needs.to_carry_over(file, spm_model))
    if spm_model:  # Checked although transformers will not use it, because llama.cpp does.
        load_processor(spm_model, found.describe(names.SPM_MODEL))

    config = configs.without_blank_roles(configs.stated_config(found))
    vocabulary = Vocabulary.of(file.read_ids().items(), _wanted_tokens(config))
    outline = file.read_outline(found.describe(names.TOKENIZER_JSON), found.budget)
    added = configs.checked({token["id"]: token for token in outline.get("added_tokens") or ()})
    added |= configs.stated_added_tokens(found, config)
    if stays and names.TOKENIZER_CONFIG in found.contents:
        return _Assembled(vocabulary, added, config, found.contents)

    ids, contents = vocabulary.ids | configs.ids_of(added), dict(found.contents)
    has_llama_class = config.get("tokenizer_class") in LLAMA_CLASSES
    config = configs.for_transformers_4(_with_generic_class(config, ids))
    # LLaMA's class applies these two options as it loads, but the generic class needs them in the file.
    if has_llama_class and ("add_bos_token" in config or "add_eos_token" in config):
        step = configs.post_processor(config, ids)
        if step != outline.get("post_processor"):
            contents[names.TOKENIZER_JSON] = file.with_outline(outline | {"post_processor": step})
    return _Assembled(vocabulary, added, config, contents)


def _with_generic_class(config: TokenizerConfig, ids: dict[str, int]) -> TokenizerConfig:
    """Replace a class that some release cannot load, or loads wrongly, and write out what it implied."""
    stated_class = config.get("tokenizer_class")
    implied: TokenizerConfig
    if stated_class in LLAMA_CLASSES:
        implied = {**configs.usual_roles(ids), "padding_side": "left"}
    elif stated_class is None:
        implied = configs.usual_roles(ids)
    elif stated_class in GENERIC_ALIASES:
        implied = {}
    else:
        return config
    kept = {key: value for key, value in config.items() if key != "auto_map"}
    return {**implied, **configs.GENERIC_OPTIONS, **kept, "tokenizer_class": GENERIC_CLASS}


def _from_sentencepiece(found: TokenizerFolder) -> _Assembled:
    content, name = found.contents[names.SPM_MODEL], found.describe(names.SPM_MODEL)
    if is_tiktoken(content):
        raise UnsupportedTokenizerError(
            f"{name} is a tiktoken file, as in Meta's download of Llama 3, and streamconv cannot convert "
            "that kind of tokenizer. Give --tokenizer the Hugging Face folder of the same model, which has "
            "a tokenizer.json"
        )
    found.require_memory(memory_needs.to_convert_sentencepiece(content))
    config = configs.with_roles_as_text(configs.without_blank_roles(configs.stated_config(found)))
    config = configs.for_transformers_4(config)
    if stated_class := config.get("tokenizer_class"):
        if stated_class not in _SPM_CLASSES:
            raise UnsupportedTokenizerError(
                f"{found.name} is a {stated_class[:80]}, whose ids streamconv cannot reproduce from "
                f"{names.SPM_MODEL} alone. Give a folder that has its {names.TOKENIZER_JSON}"
            )
        config.setdefault("padding_side", "left")  # As LLaMA's and Gemma's classes do.

    model = parse_spm_model(content, name)
    load_processor(content, name)
    vocabulary = Vocabulary.of(((text, id) for id, text in enumerate(model.pieces)), _wanted_tokens(config))
    added = configs.with_named_tokens(configs.stated_added_tokens(found, config), config, vocabulary)
    tokenizer_json, config, added = from_spm.convert(model, config, added, name, found.budget)
    contents = {file: data for file, data in found.contents.items() if file != names.ADDED_TOKENS}
    return _Assembled(vocabulary, added, config, contents | {names.TOKENIZER_JSON: tokenizer_json})


def _from_vocab_and_merges(found: TokenizerFolder) -> _Assembled:
    content = found.contents[names.VOCAB]
    if not content.lstrip().startswith(b"{"):
        raise ValueError(f"its {names.VOCAB} is not a JSON object")
    pieces = LongList(content, content.index(b"{"))
    found.require_memory(memory_needs.to_read_ids(pieces))
    config = configs.for_transformers_4(configs.without_blank_roles(configs.stated_config(found)))
    vocabulary = Vocabulary.of(read_ids(pieces).items(), _wanted_tokens(config))
    added = configs.stated_added_tokens(found, config)
    return _Assembled(vocabulary, added, {"tokenizer_class": "GPT2Tokenizer", **config}, found.contents)


def _tokenizer_of(parts: _Assembled, found: TokenizerFolder, stays: bool) -> Tokenizer:
    vocabulary, config = parts.vocabulary, parts.config
    added = configs.with_named_tokens(parts.added, config, vocabulary)
    ids = vocabulary.ids | configs.ids_of(added)
    role_texts = configs.usual_roles(ids) | {
        role: configs.text_of(config[role]) for role in configs.ROLES if role in config
    }
    special = {token["content"]: id for id, token in added.items() if token.get("special")}
    special |= {text: ids[text] for text in (*role_texts.values(), *END_TOKENS) if text in ids}
    # In OUTPUT the configs are the old model's, and may have been written for another tokenizer.
    listed_ends = [id for id in found.listed_ends if not stays or id in special.values()]
    found.document(names.TEMPLATE_JSON)  # Only to refuse a damaged one.

    tokenizer = Tokenizer(
        name=found.name,
        vocabulary=vocabulary,
        added={id: token["content"] for id, token in added.items()},
        roles={role: None if text is None else ids[text] for role, text in role_texts.items()},
        special=special,
        listed_ends=listed_ends,
        rows_of_own_model=found.rows_of_own_model,
        templates=_templates(found, config),
        contents=parts.contents,
        config=config,
        inputs=found.inputs,
        budget=found.budget,
    )
    if found.named_templates and not stays:  # Their folder is not carried over, so they go into the config.
        return tokenizer.with_templates(tokenizer.templates)
    is_unchanged = names.TOKENIZER_CONFIG in parts.contents and config == configs.stated_config(found)
    return tokenizer if is_unchanged else tokenizer.with_config(config)


def _templates(found: TokenizerFolder, config: TokenizerConfig) -> Templates:
    """As in transformers, template files win over the config."""
    in_files = dict(found.named_templates)
    if names.TEMPLATE in found.contents:
        in_files = {"default": found.contents[names.TEMPLATE].decode(), **in_files}
    if in_files or not config.get("chat_template"):
        return in_files
    return templates_in(config["chat_template"], found.name)
