"""What OUTPUT should hold: the conversion of SOURCE, with what its record shows of the options.

OUTPUT has a say in two ways, and `verify` lists every setting in which that made a difference:

- A setting that the record traces to an option is treated as if given with --set, unless `verify` gets that
  option itself. So `--set`, `--config` and `--tokenizer` need not be repeated.
- Where SOURCE and the options leave a setting open, OUTPUT's value takes the place of the default.

Whatever else SOURCE states is expected, and a contradiction is then found by comparing.
"""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from streamconv.basics.errors import InputError
from streamconv.basics.memory import Budget
from streamconv.conversion.settle import Conversion, Format, Target, settle
from streamconv.settings.decide import ranked
from streamconv.settings.facts import DERIVED_HEAD_KEYS, TIED, TOKEN_KEYS, Doubt, Origin, Party
from streamconv.settings.options import CheckedOptions
from streamconv.settings.stated import StatedSettings
from streamconv.sources.parts import Parts, read_parts
from streamconv.sources.source import Source
from streamconv.tokenizer import TOKENIZER_FILES
from streamconv.verifying.stored_output import StoredOutput
from streamconv.weights.recognize import first_family_with_names

_AS_IF_TYPED, _WHERE_OPEN = Origin(Party.USER, "OUTPUT's record"), Origin(Party.DEFAULT, "OUTPUT")
_OPTION_IN_ORIGIN = re.compile(r"(?:^| )--([a-z-]+)|^(tokenizer)$")


def expected_conversion(
    source: Source, output: StoredOutput, options: CheckedOptions, budget: Budget
) -> Conversion:
    record = output.record
    if record and record.base and not options.base:
        raise InputError(f"OUTPUT was made on top of {record.base.get('name')}; give that with --base")
    not_repeated = {name for name in (record.options if record else ()) if not getattr(options, name, None)}
    options = _with_recorded_switches(options, output)
    where_open = dict(output.settings)
    if source.config and source.config.model_type:
        where_open.pop("model_type", None)
    of_output = [
        StatedSettings(_AS_IF_TYPED, _from_options(output, options, not_repeated)),
        StatedSettings(_WHERE_OPEN, where_open),
    ]
    parts = read_parts(source, options, budget, of_output, base_describes="config" not in not_repeated)

    had_tokenizer = (
        not TOKENIZER_FILES.isdisjoint(record.sha256) if record else output.format is Format.FOLDER
    )
    target = Target(
        output.format,
        output.contents.location,
        takes_tokenizer=had_tokenizer and not_repeated.isdisjoint(["tokenizer", "chat_template"]),
        verified_record=record,
    )
    options = replace(
        options, ignore_key=[each.answer.lower() for each in parts.questions]
    )  # verify lists them.
    return settle(_with_doubts_answered(parts, output), target, options, budget)


def _with_recorded_switches(options: CheckedOptions, output: StoredOutput) -> CheckedOptions:
    options = replace(options, adapter=options.adapter or output.format is Format.ADAPTER)
    if output.record is None:
        return options
    recorded = output.record.options
    return replace(
        options,
        no_metadata=options.no_metadata
        or (not options.metadata and ("no_metadata" in recorded or "metadata" in recorded)),
        text_only=options.text_only or "text_only" in recorded,
        # The conversion has passed these checks of its inputs, or was told to skip them.
        no_diff_check=options.no_diff_check or "no_diff_check" in recorded or not options.base,
        no_weight_check=True,
        allow_small_tokenizer=True,
    )


def _from_options(output: StoredOutput, options: CheckedOptions, not_repeated: set[str]) -> dict[str, Any]:
    """OUTPUT's settings that came from options."""
    if output.record is None:
        keys = [TIED]  # Tying only says how the head is stored, and its values are compared either way.
    else:
        keys = [
            key
            for key, setting in output.record.settings.items()
            if (option := _OPTION_IN_ORIGIN.search(setting.origin))
            and not getattr(options, option[1] or option[2], None)
        ]
        if output.format is Format.CHECKPOINT and {"config", "base"} & not_repeated:
            keys += TOKEN_KEYS  # Its record is too brief to show that the base model gave these.
    return {key: value for key, value in output.settings.items() if key in keys}


def _with_doubts_answered(parts: Parts, output: StoredOutput) -> Parts:
    """Where `convert` would ask which of some values is right, OUTPUT shows the answer that it was given."""
    stated = StatedSettings(_AS_IF_TYPED, output.settings).claims(parts.terms.weights.family)[0]
    answered = [
        key
        for claim in parts.claims
        for key, doubt in claim.values.items()
        if isinstance(doubt, Doubt) and key in stated.values and doubt.allows(stated.values[key])
    ]
    return replace(parts, claims=(*parts.claims, stated.only(answered)))


def settings_on_trust(conversion: Conversion) -> list[str]:
    """Those that would be otherwise, or unknown, without OUTPUT's word."""
    model, weights, of_output = conversion.model, conversion.parts.terms.weights, (_AS_IF_TYPED, _WHERE_OPEN)
    others = [claim for claim in conversion.claims if claim.origin not in of_output]

    def without_output(key: str) -> object:
        if key == "model_type":
            family = first_family_with_names(weights) if weights.is_checkpoint else None
            return family and family.model_type
        opinions = ranked(others, key)
        return opinions[0].value if opinions else None

    return [
        model.config_name(key)
        for key, (value, origin) in conversion.decisions.items()
        if origin in of_output and key not in (*DERIVED_HEAD_KEYS, TIED) and value != without_output(key)
    ]
