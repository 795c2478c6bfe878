"""`convert_easylm_to_hf`: the flags and the habits of EasyLM's own script."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence

from streamconv import Options, StreamconvError, UsageError
from streamconv.cli.arguments import parse_value
from streamconv.cli.main import convert_and_report
from streamconv.cli.process import Parser, run
from streamconv.llama.metadata import MODEL_FIELDS
from streamconv.llama.tensors import REWARD_MODEL

_PROGRAM = "convert_easylm_to_hf"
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


def _build_parser() -> Parser:
    parser = Parser(
        prog=_PROGRAM,
        description="Stands in for EasyLM's script: writes fp16 and replaces an earlier model in the folder.",
        epilog="--llama.FIELD flags that only affect training are accepted and ignored. "
        "`streamconv convert` has more options.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--load_checkpoint", required=True, metavar="[params::]PATH")
    add("--output_dir", required=True, metavar="FOLDER")
    add("--tokenizer_path", metavar="PATH")
    add("--model_size", "--llama.base_model", dest="preset", metavar="PRESET")
    add("--is_reward_model", nargs="?", const="true", default="false", type=str.lower, metavar="true|false")
    add(
        "--nois_reward_model",
        dest="is_reward_model",
        action="store_const",
        const="false",
        help=argparse.SUPPRESS,
    )
    for field in MODEL_FIELDS:
        add(f"--llama.{field}", dest=field, type=parse_value, metavar="N")
    for field in _TRAINING_FIELDS:
        add(f"--llama.{field}", f"--nollama.{field}", nargs="?", help=argparse.SUPPRESS)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    return run(_PROGRAM, lambda: _convert(_build_parser().parse_args(argv)))


def _convert(args: argparse.Namespace) -> int:
    settings = {field: getattr(args, field) for field in MODEL_FIELDS if getattr(args, field) is not None}
    if args.is_reward_model in ("true", "t", "1"):
        settings["architectures"] = REWARD_MODEL
    elif args.is_reward_model not in ("false", "f", "0"):
        raise UsageError(f"--is_reward_model is {args.is_reward_model!r}; it must be true or false")
    # The original's flags default to "", which scripts therefore pass for "none".
    options = Options(
        dtype="fp16", preset=args.preset or None, settings=settings, tokenizer=args.tokenizer_path or None
    )
    try:
        return convert_and_report(args.load_checkpoint, args.output_dir, options, overwrite=True)
    except StreamconvError as error:
        raise type(error)(_in_our_flags(str(error))) from None


def _in_our_flags(message: str) -> str:
    """The library's advice names the flags of `streamconv convert`."""
    message = re.sub(rf"--set ({'|'.join(MODEL_FIELDS)})=(?!\.\.\.)", r"--llama.\1=", message)
    message = message.replace("--preset", "--model_size").replace("--tokenizer", "--tokenizer_path")
    others = re.findall(r"--(?!llama\.|model_size|tokenizer_path|dtype)[a-z][a-z-]+", message)
    return (
        f"{message} (for {', '.join(dict.fromkeys(others))}, use `streamconv convert`)" if others else message
    )
