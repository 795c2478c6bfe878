"""From gathered files to a tokenizer that gives the same ids in transformers 4 and 5.

A vocabulary comes in one of four forms, each with a function here. A tokenizer.json is carried over. A
sentencepiece model without one gets one, since transformers' own conversion gives other ids, and so does
Llama 3's tiktoken file. GPT-2's vocab.json and merges.txt are carried over. Files change only where they
must, and a change that a user could notice leaves a note.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.formats import json_file
from streamconv.tokenizer import classes, from_spm, from_tiktoken, memory_needs, old_release
from streamconv.tokenizer import config as configs
from streamconv.tokenizer import folder as names
from streamconv.tokenizer.chat_template import config_with_templates, stated_templates
from streamconv.tokenizer.config import AddedTokens, TokenizerConfig
from streamconv.tokenizer.files import Tokenizer
from streamconv.tokenizer.folder import TokenizerFolder, UnsupportedTokenizerError, gather
from streamconv.tokenizer.spm_model import is_tiktoken, load_processor, parse_spm_model
from streamconv.tokenizer.tokenizer_json import LongList, TokenizerJson, inserted_ids, new_file, read_ids
from streamconv.tokenizer.turns import END_TOKENS
from streamconv.tokenizer.vocabulary import Vocabulary

_NO_LENGTH_LIMIT = int(1e30)  # As transformers writes it.


@dataclass(frozen=True)
class _Assembled:
    """What each form of vocabulary is turned into."""

    vocabulary: Vocabulary
    added: AddedTokens
    config: TokenizerConfig
    contents: dict[str, bytes]
    outline: dict[str, Any] = field(default_factory=dict)  # Of a tokenizer.json that is carried over.


def load_tokenizer(
    location: str, budget: Budget, stays: bool = False, for_trainers: bool = False
) -> Tokenizer:
    """`stays` is true of a tokenizer that is already in OUTPUT. None of its files changes.

    `for_trainers` is true of one that is only for transformers 4.41, in a folder beside a checkpoint.
    """
    return assemble(replace(gather(location, budget), for_trainers=for_trainers), stays)


def assemble(found: TokenizerFolder, stays: bool) -> Tokenizer:
    has_config = names.TOKENIZER_CONFIG in found.contents
    with found.faults_reported():
        parts = _parts(found)
        if stays and has_config:  # It loads under its own class, with every token which that class adds.
            own = classes.with_default_tokens(_config(found), found.model_config)
            parts = replace(parts, config=parts.config | own)
        tokenizer = _tokenizer_of(parts, found)
    if not stays:
        return tokenizer
    return replace(
        tokenizer,
        contents=found.as_stored if has_config else tokenizer.contents | found.as_stored,
        # In OUTPUT the configs are the old model's, and may have been written for another tokenizer.
        listed_ends=[id for id in tokenizer.listed_ends if id in tokenizer.special.values()],
        notes=(),
    )


def _parts(found: TokenizerFolder) -> _Assembled:
    if names.TOKENIZER_JSON in found.contents:
        return _from_tokenizer_json(found)
    if names.SPM_MODEL in found.contents:
        is_llama_3 = is_tiktoken(found.contents[names.SPM_MODEL])
        return _from_tiktoken(found) if is_llama_3 else _from_sentencepiece(found)
    if names.VOCAB in found.contents and names.MERGES in found.contents:
        return _from_vocab_and_merges(found)
    raise InputError(
        f"{found.name} holds no {names.TOKENIZER_JSON}, {names.SPM_MODEL}, or {names.VOCAB} with "
        f"{names.MERGES}. Give the tokenizer that the model was trained with"
    )


def _config(found: TokenizerFolder) -> TokenizerConfig:
    stated = configs.stated_config(found)
    config = configs.without_blank_roles(stated)
    if blank := [role for role in stated if role not in config]:
        found.notes.append(f"the tokenizer's config names an empty {', '.join(blank)}, which is left out")
    return config


def _read_vocabulary(
    pieces: Iterable[tuple[str, int]], config: TokenizerConfig, added: Iterable[dict[str, Any]]
) -> Vocabulary:
    """Keeps the ids of all the tokens that a file or a class may name."""
    wanted = {token["content"] for token in (*configs.named_tokens(config), *added)}
    wanted.update(text for tokens in classes.DEFAULT_TOKENS.values() for text in tokens.values())
    return Vocabulary.of(pieces, wanted)


def _from_tokenizer_json(found: TokenizerFolder) -> _Assembled:
    file = TokenizerJson(found.contents[names.TOKENIZER_JSON])
    spm_model = found.contents.get(names.SPM_MODEL)
    if spm_model and is_tiktoken(spm_model):
        spm_model = None
    found.require_memory(memory_needs.to_carry_over(file, spm_model))
    if spm_model:  # Checked although transformers will not use it, because llama.cpp does.
        load_processor(spm_model, found.describe(names.SPM_MODEL))

    own, stated = _config(found), file.read_outline(found.describe(names.TOKENIZER_JSON), found.budget)
    tokens = [*(stated.get("added_tokens") or ()), *configs.stated_added_tokens(found, own).values()]
    vocabulary = _read_vocabulary(file.read_ids().items(), configs.padding_options(stated) | own, tokens)
    added = configs.with_tokens({}, tokens, vocabulary)
    ids, name = vocabulary.ids | configs.ids_of(added), classes.class_of(own, found.model_config)
    config, outline = classes.config_under(name, own, ids, found), stated
    if classes.is_rebuilt_by_both(own, found):
        return _Assembled(vocabulary, added, config, found.contents, outline)

    if name == classes.LLAMA:  # It applies these as it loads, but the generic class needs them in the files.
        config = {"padding_side": "left"} | configs.padding_options(outline) | config
        outline = outline | classes.llama_steps(config | own, outline, ids, found)
    # Release 4.57 writes the config's add_prefix_space into the pre-tokenizer, where 5 leaves the file's.
    has_prefix = (outline.get("pre_tokenizer") or {}).get("add_prefix_space")
    if has_prefix is not None and config["tokenizer_class"] == classes.GENERIC != own.get("tokenizer_class"):
        config["add_prefix_space"] = has_prefix
    if file.has_merges_as_pairs and old_release.can_write_merges_as_text(file):
        content = new_file(outline, file.vocabulary, map(" ".join, file.merges or ()))
    else:
        content = file.content if outline == stated else file.with_outline(outline)
        if file.has_merges_as_pairs:
            found.notes.append(
                "transformers 4.41, which some trainers use, has no way to load this tokenizer"
            )
    return _Assembled(vocabulary, added, config, found.contents | {names.TOKENIZER_JSON: content}, outline)


def _from_sentencepiece(found: TokenizerFolder) -> _Assembled:
    content, name = found.contents[names.SPM_MODEL], found.describe(names.SPM_MODEL)
    found.require_memory(memory_needs.to_convert_sentencepiece(content))
    config = configs.for_transformers_4(_config(found))
    if class_name := classes.class_of(config, found.model_config):
        if class_name not in classes.OF_SENTENCEPIECE:
            raise UnsupportedTokenizerError(
                f"{found.name} is a {class_name[:80]}, whose ids streamconv cannot reproduce from "
                f"{names.SPM_MODEL} alone. Give a folder that has its {names.TOKENIZER_JSON}"
            )
        config.setdefault("padding_side", "left")  # As LLaMA's and Gemma's classes do.
        found.notes.append(
            f"the tokenizer gets a {names.TOKENIZER_JSON} that gives exactly sentencepiece's ids. From "
            f"{names.SPM_MODEL} alone, transformers ignores the model's normalization and user symbols, and "
            "may give other ids for a space at the start of a text or around an added token"
        )

    model = parse_spm_model(content, name)
    load_processor(content, name)
    vocabulary = _read_vocabulary(((text, id) for id, text in enumerate(model.pieces)), config, ())
    added = configs.with_named_tokens(configs.stated_added_tokens(found, config), config, vocabulary)
    tokenizer_json, config, added = from_spm.convert(model, config, added, name, found.budget)
    contents = {file: data for file, data in found.contents.items() if file != names.ADDED_TOKENS}
    if symbols := from_spm.symbols_for_llama_cpp(model):
        contents[names.ADDED_TOKENS] = json_file.serialize(symbols)
    return _Assembled(vocabulary, added, config, contents | {names.TOKENIZER_JSON: tokenizer_json})


def _from_tiktoken(found: TokenizerFolder) -> _Assembled:
    """The tiktoken file is not kept, as other tools take a tokenizer.model for sentencepiece's."""
    if not from_tiktoken.is_llama_3(found.contents[names.SPM_MODEL]):
        raise UnsupportedTokenizerError(
            f"{found.describe(names.SPM_MODEL)} is a tiktoken file, but not that of Meta's Llama 3, the only "
            "one that streamconv can convert. If it should be, download it again. Otherwise give --tokenizer "
            f"the Hugging Face folder of the same model, which has a {names.TOKENIZER_JSON}"
        )
    found.require_memory(memory_needs.FOR_LLAMA_3)
    if not found.meta_params:
        found.notes.append(
            "the special tokens have the names with which Llama 3.1 was published. For those of Llama 3, "
            "which has no <|eom_id|> and numbers its reserved tokens otherwise, put the model's params.json "
            f"beside {names.SPM_MODEL}"
        )
    # Llama 3.1 brought both the scaling and the new names.
    is_first_release = bool(found.meta_params) and not found.meta_params.get("use_scaled_rope")
    config = configs.for_transformers_4(_config(found))
    added = from_tiktoken.special_tokens(is_first_release) | configs.stated_added_tokens(found, config)
    tokenizer_json, config, vocabulary = from_tiktoken.convert(found.contents[names.SPM_MODEL], added, config)
    found.listed_ends += [id for id, token in added.items() if token["content"] in from_tiktoken.STOP_TOKENS]
    contents = {file: data for file, data in found.contents.items() if file != names.SPM_MODEL}
    return _Assembled(vocabulary, added, config, contents | {names.TOKENIZER_JSON: tokenizer_json})


def _from_vocab_and_merges(found: TokenizerFolder) -> _Assembled:
    content = found.contents[names.VOCAB]
    if not content.lstrip().startswith(b"{"):
        raise ValueError(f"its {names.VOCAB} is not a JSON object")
    pieces = LongList(content, content.index(b"{"))
    found.require_memory(memory_needs.to_read_ids(pieces))
    config = _config(found)
    tokens = configs.stated_added_tokens(found, config).values()
    vocabulary = _read_vocabulary(read_ids(pieces).items(), config, tokens)
    added = configs.with_tokens({}, tokens, vocabulary)
    name = classes.class_of(config, {}) or classes.GPT2
    config = classes.config_under(name, config, vocabulary.ids | configs.ids_of(added), found)
    return _Assembled(vocabulary, added, config, found.contents)


def _tokenizer_of(parts: _Assembled, found: TokenizerFolder) -> Tokenizer:
    vocabulary, templates = parts.vocabulary, stated_templates(found, parts.config)
    config = needed = config_with_templates(parts.config, templates)
    if found.is_for_transformers:
        config = config | {
            "model_max_length": config.get("model_max_length", config.get("max_len", _NO_LENGTH_LIMIT))
        }
    named = configs.padding_options(parts.outline) | classes.with_default_tokens(config, {})
    added = configs.with_named_tokens(parts.added, named, vocabulary)
    ids = vocabulary.ids | configs.ids_of(added)
    named = configs.usual_roles(ids) | named
    role_texts = {role: configs.text_of(named[role]) for role in configs.ROLES if role in named}
    special = {token["content"]: id for id, token in added.items() if token.get("special")}
    special |= {text: ids[text] for text in (*role_texts.values(), *END_TOKENS) if text in ids}
    found.document(names.TEMPLATE_JSON)  # Only to refuse a damaged one.

    tokenizer = Tokenizer(
        name=found.name,
        vocabulary=vocabulary,
        added={id: token["content"] for id, token in added.items()},
        stated_added=parts.added,
        roles={role: None if text is None else ids[text] for role, text in role_texts.items()},
        special=special,
        inserted=inserted_ids(parts.outline),
        listed_ends=found.listed_ends,
        rows_of_own_model=found.model_config.get("vocab_size"),
        templates=templates,
        contents=parts.contents,
        config=config,
        inputs=found.inputs,
        notes=tuple(found.notes),
        budget=found.budget,
    )
    if found.named_templates:  # Their folder is not carried over, and this file would hide the config's.
        tokenizer = tokenizer.without_files(names.TEMPLATE)
    is_unchanged = names.TOKENIZER_CONFIG in parts.contents and needed == configs.stated_config(found)
    return (
        tokenizer if is_unchanged and not old_release.has_newer_map(found) else tokenizer.with_config(config)
    )
