"""`score`: its loss, its windows and what it refuses. tests/families compares its logits with Flax's."""

import json
import sys
import threading

import numpy as np
import pytest
import sentencepiece

import streamconv
from benchmarks import measure
from streamconv.basics.memory import Budget
from streamconv.basics.sizes import MIB
from streamconv.scoring import attention, bands, forward
from streamconv.tokenizer import load_tokenizer
from streamconv.tokenizer.text import with_sentencepiece, with_tokenizer_json
from tests.support import COMMAND, DATA, arguments, config_of, expected, fill, flax_logits
from tests.support.checkpoints import SETTINGS, load_tensors, random_params, save
from tests.support.meta import Strided, torch_save
from tests.support.probe_tokenizers import ids_of
from tests.support.spm import hard_texts, train

SAMPLE = DATA / "sample"
TEXT = expected("sample")["text"]
ENCODE = sentencepiece.SentencePieceProcessor(str(SAMPLE / "tokenizer.model")).encode


@pytest.fixture
def converted(out):
    streamconv.convert(SAMPLE, out, tokenizer=SAMPLE / "tokenizer.model")
    return out


def test_the_samples_loss(cli, converted):
    result = json.loads(cli("score", converted, "--text", TEXT, "--json").out)
    assert round(result["loss"], 4) == 0.3699
    assert result["perplexity"] == pytest.approx(np.exp(result["loss"]))
    assert result["next_tokens"][0]["piece"] == "</s>"
    ids = np.load(SAMPLE / "logits.npz")["ids"][0].tolist()
    for typed in (ids, [str(ids)], [",".join(map(str, ids))]):
        assert "loss        0.3699" in cli("score", converted, "--ids", *typed).out


@pytest.mark.parametrize("wrong", [{"num_attention_heads": 2}, {"rope_theta": 10}])
def test_wrong_settings_score_worse(converted, wrong):
    assert streamconv.score(converted, text=TEXT, settings=wrong).loss > 0.5
    assert config_of(converted)["num_attention_heads"] == 4


def test_what_cannot_be_scored(cli, converted, tmp_path):
    cli("score", converted, "--ids", 1, 448).refused("448 is outside")
    cli("score", converted, "--text", "").refused("1 tokens")
    cli("score", converted, "--set", "max_position_embeddings=1").refused("the context is 1")
    cli("score", converted, "--set", "num_attention_heads=3").refused("does not fit")
    cli("score", SAMPLE).refused("convert the checkpoint first")
    streamconv.convert(SAMPLE, tmp_path / "bare")
    cli("score", tmp_path / "bare").refused("--tokenizer", "--ids")


def test_a_broken_model_does_not_get_a_number(cli, tmp_path, out):
    params = random_params()
    params["transformer/h/0/attention/wo/kernel"][0, 0] = np.nan
    streamconv.convert(save(tmp_path / "model", params), out, settings=SETTINGS, allow_nonfinite=True)
    cli("score", out, "--ids", 1, 2, "--json").refused("not a working model")


def test_a_text_file_as_windows_saves_it_and_the_largest_loss(cli, converted, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8-sig")
    flags = [converted, "--text-file", tmp_path / "text", "--max-loss"]
    assert "loss        0.3699" in cli("score", *flags, 0.37).out
    outcome = cli("score", *flags, 0.36, "--json")
    outcome.refused("0.3699, above --max-loss 0.36")
    assert (round(json.loads(outcome.out)["loss"], 4), json.loads(outcome.out)["error"]["retry"]) == (
        0.3699,
        False,
    )
    (tmp_path / "text").write_text("ä", encoding="latin-1")
    cli("score", *flags, 1).refused("not UTF-8")


def test_a_text_file_has_the_same_limit_as_a_text(cli, tmp_path, out):
    streamconv.convert(SAMPLE, out)
    (tmp_path / "text").write_bytes(b"a" * 1_000_001)
    cli("score", out, "--text-file", tmp_path / "text").refused("1,000,001 characters", code=2)
    # Neither a byte-order mark nor a CR counts, so this gets as far as the missing tokenizer.
    (tmp_path / "text").write_bytes(b"\xef\xbb\xbf" + b"a\r\n" * 500_000)
    cli("score", out, "--text-file", tmp_path / "text").refused("needs a tokenizer.model")


@pytest.mark.parametrize("setting", ["rope_layout=half", "lora_alpha=2", "eos_token_id=3", "pad_token_id=3"])
def test_score_takes_no_setting_that_it_would_ignore(cli, converted, setting):
    cli("score", converted, "--set", setting).refused(setting.partition("=")[0], code=2)


@pytest.mark.parametrize("cores", [1, 3])
@pytest.mark.parametrize("fixture", ["gemma", "gptj", "mistral", "olmo"])
def test_many_bands_blocks_and_tiles_give_the_logits_of_flax(cli, out, monkeypatch, fixture, cores):
    source, flags = arguments(fixture)
    assert cli("convert", source, out, *flags).code == 0
    monkeypatch.setattr(forward, "allowed_cores", lambda: cores)
    monkeypatch.setattr(forward, "MOST_ROWS", 11)  # Tokens in a block.
    monkeypatch.setattr(bands, "MOST_ROWS", 13)
    monkeypatch.setattr(attention, "KEYS_AT_ONCE", 5)
    monkeypatch.setattr(attention, "_QUERIES_AT_ONCE", 3)
    flax = flax_logits(fixture)
    ours = streamconv.score(out, ids=flax["ids"][0], keep_logits=True).logits
    assert np.abs(ours - flax["logits"][0]).max() < 1e-4


def test_matrices_that_pytorch_stored_transposed(converted, tmp_path, monkeypatch):
    monkeypatch.setattr(bands, "MOST_ROWS", 13)
    folder = fill(tmp_path / "turned", {"config.json": config_of(converted)})
    turned = {
        name: Strided(values.T.ravel(), 0, values.shape, (1, len(values))[: values.ndim])
        for name, values in load_tensors(converted).items()
    }
    torch_save(folder / "pytorch_model.bin", turned.items())
    assert round(streamconv.score(folder, ids=flax_logits("sample")["ids"][0]).loss, 4) == 0.3699


@pytest.mark.parametrize("name", ["lm_head.weight", "model.embed_tokens.weight"])
def test_a_damaged_pytorch_file_gets_no_score(cli, converted, tmp_path, monkeypatch, name):
    monkeypatch.setattr(bands, "MOST_ROWS", 13)
    folder, tensors = fill(tmp_path / "torch", {"config.json": config_of(converted)}), load_tensors(converted)
    path = torch_save(folder / "pytorch_model.bin", tensors.items())
    content = bytearray(path.read_bytes())
    content[content.index(tensors[name][-1].tobytes())] ^= 1
    path.write_bytes(content)
    cli("score", folder, "--ids", 1, 2).refused("damaged")


def test_an_error_while_reading_ahead_is_reported_and_leaves_no_thread(converted):
    threads = threading.active_count()

    def cut_the_last_shard(*_):
        max(converted.glob("*.safetensors")).write_bytes(b"")

    with pytest.raises(streamconv.SourceChangedError):
        streamconv.score(converted, ids=[1, 2], on_progress=cut_the_last_shard)
    assert threading.active_count() == threads


def losses(logits, targets):
    logits = logits.astype(float)
    return np.log(np.exp(logits).sum(axis=1)) - logits[range(len(targets)), targets]


@pytest.mark.parametrize("count", [8, 9, 15, 16, 30])
def test_every_id_after_the_first_is_scored_once(tmp_path, out, count):
    """The vocabulary is large enough for the head to come in several tiles."""
    streamconv.convert(save(tmp_path / "model", random_params(vocab=1500)), out, settings=SETTINGS)
    ids, progress = np.random.default_rng(count).integers(1500, size=count).tolist(), []
    windows = [ids[start : start + 8] for start in range(0, count - 1, 7)]
    alone = [streamconv.score(out, ids=window, keep_logits=True) for window in windows]
    wanted = np.concatenate([*(each.logits[:-1] for each in alone), alone[-1].logits[-1:]])
    found = streamconv.score(
        out,
        ids=ids,
        settings={"max_position_embeddings": 8},
        keep_logits=True,
        on_progress=lambda *told: progress.append(told),
    )
    assert np.array_equal(found.logits, wanted)
    assert found.loss == pytest.approx(losses(wanted[:-1], ids[1:]).mean(), abs=1e-6)
    assert (found.tokens, found.next_tokens) == (count, alone[-1].next_tokens)
    assert bool(found.notes) == (count > 8)
    (before, _), (done, total) = progress[-2:]
    assert before < done == total


def test_each_window_of_a_text_starts_with_bos(cli, converted):
    text = " ".join([TEXT] * 30)
    ids = ENCODE(text)
    windows = [[1, *ids[start : start + 255]] for start in range(0, len(ids), 255)]
    total = sum(streamconv.score(converted, ids=window).loss * (len(window) - 1) for window in windows)
    assert streamconv.score(converted, text=text).loss == pytest.approx(total / len(ids))
    outcome = cli("score", converted, "--text", text)
    assert "the text was scored in 3 windows" in outcome.out
    assert "100%" in outcome.err


def test_garbage_after_the_first_window_is_seen(cli, converted):
    good = " ".join([TEXT] * 13)
    limit = streamconv.score(converted, text=good).loss + 1
    outcome = cli("score", converted, "--text", good + " qzx jv" * 300, "--max-loss", limit)
    outcome.refused("above --max-loss")


def test_a_reward_model_takes_no_more_than_its_context(cli, out):
    streamconv.convert(DATA / "reward", out)
    command = ["score", out, "--set", "max_position_embeddings=8", "--ids"]
    assert "reward" in cli(*command, *range(8)).out
    cli(*command, *range(9)).refused("9 tokens", "context of 8")


@pytest.mark.parametrize("kind", ["llama", "ahma", "across_words", "no_dummy_prefix"])
def test_a_long_text_gets_the_ids_that_it_would_get_whole(tmp_path, out, kind):
    given = str(fill(tmp_path / "given", {"tokenizer.model": train(kind)}))
    fill(out, load_tokenizer(given, Budget(None)).files(64))
    text = " ".join([*hard_texts(3000), "1" * 9000, " " * 9000, "\n" * 9001, *hard_texts(300, seed=2)])
    processor = sentencepiece.SentencePieceProcessor(model_proto=train(kind))
    assert list(with_sentencepiece(given, text, Budget(None)).ids) == processor.encode(text)
    assert list(with_tokenizer_json(str(out), text, Budget(None)).ids) == ids_of(out, [text])[0][1:]


@pytest.mark.skipif(sys.platform != "linux", reason="memory is measured through /proc")
def test_a_long_text_fits_a_small_budget(tmp_path, out):
    """Tokenized whole, this text would need 150 MiB."""
    source = save(tmp_path / "model", random_params(vocab=448, layers=1))
    settings = SETTINGS | {"max_position_embeddings": 256}
    streamconv.convert(source, out, tokenizer=SAMPLE / "tokenizer.model", settings=settings)
    fill(tmp_path, {"text": "\n".join([TEXT] * 4000)})
    command = [*COMMAND, "score", out, "--text-file", tmp_path / "text", "--max-memory=72MiB", "--quiet"]
    assert measure.measure(command, tmp_path).peak_bytes <= 72 * MIB


def test_another_rope_scaling_is_refused_before_any_work(out):
    streamconv.convert(DATA / "gqa", out, settings={"rope_scaling": {"rope_type": "yarn", "factor": 4.0}})
    with pytest.raises(
        streamconv.InputError, match="lacks the rope scaling"
    ):  # Not for its lack of a tokenizer.
        streamconv.score(out, on_progress=pytest.fail)
