"""`convert_easylm_to_hf` and `convert_hf_to_easylm`: the flags and the habits of EasyLM's own scripts.

Each also takes the options of the streamconv command behind it, so the advice in an error always works.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any

import streamconv
from streamconv import InputError, UsageError
from streamconv.basics.errors import SettingError
from streamconv.cli.arguments import Parser, options_in, parse_value
from streamconv.cli.shell import announcer, report
from streamconv.families import FAMILIES
from streamconv.families.llama_scripts import UPSTREAM_FIELDS
from streamconv.settings.options import FLAGS, IMPORT_FLAGS, checked_location
from streamconv.settings.presets import preset_facts, preset_name
from streamconv.storage.locations import looks_like_a_repository

_OWN_FLAGS = {field: f"--llama.{field}" for field in UPSTREAM_FIELDS}
_NOT_SIZES = ("rms_norm_eps", "max_position_embeddings", "rope_theta")
# EasyLM's other `llama` flags only shape training, and scripts pass them along.
_TRAINING_FIELDS = (
    "initializer_range",
    "embedding_dropout",
    "feedforward_dropout",
    "attention_dropout",
    "residue_dropout",
    "remat_policy",
    "scan_attention",
    "scan_mlp",
    "scan_query_chunk_size",
    "scan_key_chunk_size",
    "scan_mlp_chunk_size",
    "fcm_min_ratio",
    "fcm_max_ratio",
)


def _parser(program: str, description: str, example: str) -> Parser:
    ignored = "--llama.FIELD flags that only affect training are accepted and ignored."
    parser = Parser(prog=program, description=f"{description}\n{ignored}", example=f"{program} {example}")
    parser.add_argument("--model_size", "--llama.base_model", dest="model_size", metavar="PRESET")
    parser.add_argument("--step", metavar="N|latest", help="which of a run's checkpoints")
    parser.add_argument("--overwrite", action="store_true", help=argparse.SUPPRESS)  # It always overwrites.
    for field, flag in _OWN_FLAGS.items():
        older_names = ["--llama.max_sequence_length"] if field == "max_position_embeddings" else []
        parser.add_argument(flag, *older_names, dest=field, type=parse_value, metavar="N")
    for field in _TRAINING_FIELDS:
        parser.add_argument(f"--llama.{field}", f"--nollama.{field}", nargs="?", help=argparse.SUPPRESS)
    return parser


def _add_switch(parser: Parser, name: str, default: bool) -> None:
    """As absl spells one."""

    def truth(word: str) -> bool:
        if word.lower() not in ("true", "t", "1", "false", "f", "0"):
            raise UsageError(f"--{name} is {word!r}; it must be true or false")
        return word.lower() in ("true", "t", "1")

    parser.add_argument(f"--{name}", nargs="?", const=True, default=default, type=truth, metavar="true|false")
    parser.add_argument(f"--no{name}", dest=name, action="store_false", help=argparse.SUPPRESS)


def _fields_in(args: argparse.Namespace) -> dict[str, Any]:
    return {field: getattr(args, field) for field in UPSTREAM_FIELDS if getattr(args, field) is not None}


def convert_easylm_to_hf(words: Sequence[str]) -> int:
    parser = _parser(
        "convert_easylm_to_hf",
        "Stands in for EasyLM's script: writes fp16 and replaces an earlier model in the folder.",
        "--load_checkpoint=params::run/streaming_params --tokenizer_path=tokenizer.model --output_dir=hf",
    )
    parser.add_argument("--load_checkpoint", required=True, metavar="[params::]PATH")
    parser.add_argument("--output_dir", required=True, metavar="FOLDER")
    parser.add_argument("--tokenizer_path", metavar="PATH")
    _add_switch(parser, "is_reward_model", False)
    parser.add_options(FLAGS)
    args = parser.parse_args(words)
    options = options_in(args)
    reward = {"architectures": "ForSequenceClassification"} if args.is_reward_model else {}
    options["settings"] = _fields_in(args) | reward | options["settings"]
    # The original's flags default to "", which scripts therefore pass for "none".
    for name, value in {"dtype": "fp16", "preset": args.model_size, "tokenizer": args.tokenizer_path}.items():
        options[name] = options[name] or value or None
    convert = partial(
        streamconv.convert,
        args.load_checkpoint,
        args.output_dir,
        step=args.step,
        overwrite=True,
        on_start=announcer(args),
    )
    try:
        return report(partial(convert, **options), args)
    except SettingError as error:
        raise InputError(error.spelled(_OWN_FLAGS)) from None


def convert_hf_to_easylm(words: Sequence[str]) -> int:
    parser = _parser(
        "convert_hf_to_easylm",
        "Stands in for EasyLM's and Tulu's scripts, and replaces an earlier output. Sizes come from "
        "the model's config.json or params.json.",
        "--hf_model=llama-2-7b --output_file=llama-2-7b.easylm",
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument(
        "--hf_model", metavar="FOLDER|OWNER/REPO", help="written in bf16 unless --float_dtype is given"
    )
    source.add_argument(
        "--checkpoint_dir", metavar="FOLDER", help="written in its own dtype unless --float_dtype is given"
    )
    parser.add_argument("--output_file", required=True, metavar="FILE")
    parser.add_argument("--float_dtype", metavar="bf16|fp16|fp32")
    _add_switch(parser, "streaming", True)
    _add_switch(parser, "use_safetensors", False)  # The folder shows which it has.
    parser.add_options(IMPORT_FLAGS)
    args = parser.parse_args(words)
    options, folder = (
        options_in(args),
        checked_location(args.hf_model or args.checkpoint_dir or "", "the model"),
    )
    if args.hf_model:
        # Upstream's script takes the name of a model on the Hub too, and ignores the dtype unless it streams.
        folder = f"hf://{folder}" if looks_like_a_repository(folder) else folder
        args.float_dtype = (args.float_dtype or "bf16") if args.streaming else "fp32"
    options["dtype"] = options["dtype"] or args.float_dtype or None
    options["step"] = args.step
    _refuse_other_sizes(args, folder, options)
    others = {field: value for field, value in _fields_in(args).items() if field in _NOT_SIZES}
    options["settings"] = others | options["settings"]
    options |= {"overwrite": True, "streaming": args.streaming, "on_start": announcer(args)}
    return report(partial(streamconv.to_easylm, folder, args.output_file, **options), args)


def _refuse_other_sizes(args: argparse.Namespace, folder: str, options: dict[str, Any]) -> None:
    fields = {field: value for field, value in _fields_in(args).items() if field not in _NOT_SIZES}
    if not (fields or args.model_size):
        return
    found = streamconv.inspect(folder, **options)
    if found.error:
        raise found.error
    if found.family is None:  # It is a run of several steps, for which the conversion asks.
        return
    claimed = {field: (value, _OWN_FLAGS[field]) for field, value in fields.items()}
    family = next(family for family in FAMILIES if family.title == found.family)
    if args.model_size:
        preset = {fact.key: fact.value for fact in preset_facts(preset_name(args.model_size), family)}
        for field in UPSTREAM_FIELDS:
            # Fine-tuning often adds tokens, so a preset's vocabulary does not count.
            if field not in ("vocab_size", *_NOT_SIZES):
                claimed.setdefault(field, (preset[field], f"--model_size {args.model_size}"))
    for field, (value, flag) in claimed.items():
        actual = found.settings[family.config_name(field)].value
        if value != actual:
            raise InputError(
                f"{flag} gives {field} {value}, but the model in {found.source} has {actual}. Sizes come "
                "from the model's own files, so leave the flag out"
            )
