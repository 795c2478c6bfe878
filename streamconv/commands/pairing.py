"""Which stored tensor `verify` holds against which, once the files around them are in order."""

from __future__ import annotations

from streamconv.checking.compare import Pair
from streamconv.commands import folder_checks
from streamconv.commands.folder_checks import damage_is_a_mismatch
from streamconv.commands.survey import Survey
from streamconv.errors import MismatchError
from streamconv.families.rules import LM_HEAD
from streamconv.formats.hf_folder import CONFIG
from streamconv.formats.layout import Entry
from streamconv.plan import Tensor, plan_folder
from streamconv.record import Record
from streamconv.settings.claims import Setting
from streamconv.settings.hf_config import Config
from streamconv.sources.stored_model import StoredModel
from streamconv.storage import Folder
from streamconv.weights.matching import HF

FROM_OUTPUT = f"OUTPUT's {CONFIG}"


def pairs_by_record(survey: Survey, folder: Folder, record: Record) -> list[Pair]:
    """We wrote this folder from this source, so every file must be as we would write it."""
    folder_checks.refuse_stale_weights(folder, survey.plan)
    pairs = [
        pair
        for shard in survey.plan.shards
        for pair in folder_checks.shard_pairs(folder, shard, survey.budget)
    ]
    folder_checks.check_small_files(survey, folder, record)
    return pairs


def pairs_by_config(survey: Survey, folder: Folder, trainer_config: Config | None) -> list[list[Pair]]:
    """For a folder without our record: the pairs for each way in which one may have come from the other."""
    with damage_is_a_mismatch():
        stored = StoredModel(folder.location, survey.budget, FROM_OUTPUT)
        theirs = stored.resolve().model
    survey.statements.recalled, survey.statements.recalled_type = (
        stored.claims,
        Setting(stored.family.model_type, FROM_OUTPUT),
    )
    if trainer_config:
        survey.statements.recalled = [*trainer_config.claims(stored.family), *stored.claims]
    ingredients = survey.ingredients
    folder_checks.check_same_model(survey, theirs, stored)
    with damage_is_a_mismatch():
        weights = stored.weights_as(ingredients.weights.family, with_tied_head=True)
    forward, backward = [], []
    for (rule, layer), tensor in ingredients.tensors(HF, survey.options.dtype).items():
        found = weights.stored.get((rule.role, layer))
        if found is None or found.shape != tensor.terms[0].shape:
            raise MismatchError(
                f"{folder.name} lacks {tensor.entry.name} of shape {list(tensor.entry.shape)}",
                tensor.entry.name,
            )
        own, dtype = tensor.terms[0], found.view.dtype
        if (
            survey.options.is_set("dtype")
            and dtype is not tensor.entry.dtype
            and own.view.dtype is not survey.options.dtype
        ):
            raise MismatchError(
                f"{found.name} is {dtype.label}, where {tensor.entry.dtype.label} is expected", found.name
            )
        forward.append(
            Pair(Tensor(Entry(found.name, dtype, tensor.entry.shape), tensor.terms, tensor.product), found)
        )
        backward.append(
            Pair(Tensor(Entry(own.name, own.view.dtype, tensor.entry.shape), (found,), transposed=True), own)
        )
    if ingredients.model.tie_word_embeddings and not stored.is_tied:
        # The folder's own head must then be the embedding.
        head = weights.stored[LM_HEAD, None]
        forward.append(
            Pair(Tensor(Entry(head.name, head.view.dtype, head.shape), forward[0].tensor.terms), head)
        )
    # 0.1.0 wrote no record, and left its folders without a transformers_version.
    plan = plan_folder(ingredients, None)
    is_from_checkpoint = not trainer_config and "transformers_version" not in stored.config.document
    is_from_checkpoint &= any(shard.name in stored.files.names for shard in plan.shards)
    if is_from_checkpoint:
        folder_checks.refuse_stale_weights(folder, plan)
    if (
        is_from_checkpoint
        or any(pair.tensor.is_sum for pair in forward)
        or all(pair.tensor.keeps_bits for pair in forward)
    ):
        return [forward]
    # A cast loses bits in one direction only, so the wider side is the likelier original.
    is_narrower = sum(pair.found.view.size for pair in backward) < sum(
        pair.found.view.size for pair in forward
    )
    return [backward, forward] if is_narrower or trainer_config else [forward, backward]
