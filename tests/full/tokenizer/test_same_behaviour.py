"""A converted folder's tokenizer behaves as its source's does, wherever transformers 4 and 5 agree on that.

Two differences are meant, and follow from a case's files: a folder that has only a sentencepiece model gives
that library's ids, and a token that only the class would add is left out.

Each case is a seeded choice of a vocabulary, a class and options. TOKENIZER_CASES=1000 tries more of them.
"""

import json
import os
import random
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import sentencepiece
import tokenizers
import transformers

import streamconv
from streamconv.basics.memory import Budget
from streamconv.tokenizer import load_tokenizer, loads_in_trainers
from tests.full.tokenizer.sentencepiece_answers import Promised
from tests.support import CASES, ROOT, TOOLS, config_of, contents, edit, fill
from tests.support.checkpoints import SETTINGS, random_params, save
from tests.support.spm import SYMBOLS, hard_texts, train

SEEDS = range(int(os.environ.get("TOKENIZER_CASES", 120)))
ROWS = 1216
SPACE, UNSTATED = "\u2581", object()
PLAIN_TEXTS = ["The grey wolf", "wolf , fox . It isn't", "two  spaces\n", "ﬁne ｆｕｌｌ a\u0308", "[INST] a"]
PLAIN_TEXTS += ["a, b", "a,b"]
TOKENS = ["<s>", "</s>", "<unk>", "<bos>", "<|endoftext|>", "<new>", "<pad>", "<mask>", "<named>", "<image>"]
TEXTS = [*PLAIN_TEXTS, " The", *(form % token for token in TOKENS for form in ("a%sb", "a %s b"))]
FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
TEMPLATE = "{%% for m in messages %%}%s {{ m.role }}\r\n{{ m.content }}{{ eos_token }}{%% endfor %%}"

LLAMA = ["LlamaTokenizer", "LlamaTokenizerFast", UNSTATED]
GENERIC = ["PreTrainedTokenizerFast", "TokenizersBackend"]
# Each kind of vocabulary, with the classes that it is published under.
CLASSES = {
    "prepend": [*LLAMA, *LLAMA, *GENERIC, "CodeLlamaTokenizer"],
    "metaspace": [*LLAMA, *LLAMA, *GENERIC],
    "gemma": ["GemmaTokenizer", "GemmaTokenizerFast", *GENERIC],
    "bytes": [*GENERIC, "GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer", *LLAMA],
    "vocab.json": ["GPT2Tokenizer", "Qwen2Tokenizer"],
    "sentencepiece": LLAMA,
    "nfkc sentencepiece": LLAMA,
}
OPTIONS = {
    "add_prefix_space": [True, False, None],
    "legacy": [True, False],
    "add_bos_token": [True, False],
    "add_eos_token": [True, False],
    "padding_side": ["left", "right"],
    "truncation_side": ["left", "right"],
    "clean_up_tokenization_spaces": [True, False],
    "split_special_tokens": [True, False, False],
    "model_max_length": [20, int(1e30)],
    "model_input_names": [["input_ids", "token_type_ids", "attention_mask"]],
}
# For a kind of vocabulary that lacks a token which the class names: what takes that role instead.
STAND_INS = {
    ("bytes", "LlamaTokenizer"): {
        "bos_token": "<|endoftext|>",
        "eos_token": "<|endoftext|>",
        "unk_token": None,
    },
    ("bytes", "GPTNeoXTokenizer"): {"pad_token": None},
    ("gemma", "GemmaTokenizer"): {"mask_token": None},
    ("prepend", "CodeLlamaTokenizer"): {
        f"{role}_token": None for role in ("prefix", "middle", "suffix", "eot")
    },
}
RARE_OPTIONS = {"max_len": 30, "tokenizer_file": None, "image_token": "<image>"}


@cache
def pieces_model(kind):
    """A sentencepiece model, and its vocabulary and merges as transformers extracts them."""
    names = {"bos_piece": "<bos>", "eos_piece": "<eos>", "pad_id": 3, "add_dummy_prefix": False}
    model = train("llama", **names) if kind == "gemma" else train("llama")
    processor = sentencepiece.SentencePieceProcessor(model_proto=model)
    vocab = {processor.id_to_piece(id): id for id in range(len(processor))}
    cuts = ((text[:cut], text[cut:]) for text in vocab for cut in range(1, len(text)))
    return model, vocab, [pair for pair in cuts if pair[0] in vocab and pair[1] in vocab]


@cache
def bytes_model():
    backend = tokenizers.ByteLevelBPETokenizer()
    backend.train_from_iterator(hard_texts(200), 400, special_tokens=["<|endoftext|>"], show_progress=False)
    return backend.to_str()


def backend_of(kind):
    """With the tokens that it uses as BOS and EOS."""
    if kind in ("bytes", "vocab.json"):
        return tokenizers.Tokenizer.from_str(bytes_model()), "<|endoftext|>", "<|endoftext|>"
    _, vocab, merges = pieces_model(kind)
    model = tokenizers.models.BPE(vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    backend, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    if kind == "metaspace":
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:
        prefix = [] if kind == "gemma" else [normalizers.Prepend(SPACE)]
        backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1)])
    unknown, bos, eos = list(vocab)[:3]
    backend.add_special_tokens([unknown, bos, eos])
    return backend, bos, eos


def random_tokenizer(rng):
    """The kind of its vocabulary, and its files."""
    kind, files = rng.choice(list(CLASSES)), {}
    backend, bos, eos = backend_of(kind)
    config = {key: rng.choice(values) for key, values in OPTIONS.items() if rng.random() < 0.4}
    config |= {key: value for key, value in RARE_OPTIONS.items() if rng.random() < 0.08}
    config["tokenizer_class"] = rng.choice(CLASSES[kind])
    # No release loads these classes with null, and Qwen2's is made for no prefix.
    if "GPT" in str(config["tokenizer_class"]) and config.get("add_prefix_space") is None:
        config.pop("add_prefix_space", None)
    elif config["tokenizer_class"] == "Qwen2Tokenizer":
        config["add_prefix_space"] = False

    def flags():
        chosen = {flag: rng.random() < 0.3 for flag in FLAGS}
        # sentencepiece has nothing like these, so it could not say what is right.
        return chosen | dict.fromkeys(FLAGS[:3], False) if "sentencepiece" in kind else chosen

    new = rng.sample(["<new>", "<pad>"], rng.randint(0, 2))
    backend.add_tokens([tokenizers.AddedToken(text, **flags()) for text in new])
    if rng.random() < 0.7:
        template = rng.choice([f"{bos} $A", f"{bos} $A", f"{bos} $A {eos}"])
        special = [(text, backend.token_to_id(text)) for text in {bos, eos}]
        backend.post_processor = tokenizers.processors.TemplateProcessing(template, None, special)
    if rng.random() < 0.2:
        side = rng.choice(["left", "right"])
        backend.enable_padding(direction=side, pad_id=backend.token_to_id(eos), pad_token=eos)
    if rng.random() < 0.1:
        backend.enable_truncation(50, direction="left")
    document = json.loads(backend.to_str())
    as_text = [" ".join(pair) for pair in document["model"]["merges"]]
    if kind == "vocab.json":
        files["vocab.json"] = document["model"]["vocab"]
        files["merges.txt"] = "\n".join(["#version: 0.2", *as_text, ""])
    elif "sentencepiece" in kind:
        files["tokenizer.model"] = train("ahma" if "nfkc" in kind else "llama")
    else:
        document["model"]["merges"] = rng.choice([as_text, document["model"]["merges"]])
        files["tokenizer.json"] = document
        if kind != "bytes" and rng.random() < 0.7:
            files["tokenizer.model"] = pieces_model(kind)[0]

    roles = {"bos_token": bos, "eos_token": eos} if rng.random() < 0.8 else {}
    if rng.random() < 0.6:
        roles["pad_token"] = rng.choice([eos, "<pad>", None])
    if rng.random() < 0.3:
        roles["additional_special_tokens"] = rng.sample(["<new>", "<named>"], rng.randint(1, 2))
    elif rng.random() < 0.2:
        config["extra_special_tokens"] = rng.choice([["<named>"], {"image_token": "<image>"}, {}])
    with_flags = {
        role: {"content": text, **flags(), "special": True} if isinstance(text, str) else text
        for role, text in roles.items()
    }
    added = {
        token["id"]: {key: token[key] for key in ("content", *FLAGS)} for token in document["added_tokens"]
    }
    era = rng.choice(["decoder", "decoder", "map", "typed", "plain"])
    if era == "decoder":
        config |= roles | {"added_tokens_decoder": added}
        files["special_tokens_map.json"] = rng.choice([roles, {"eos_token": bos}])  # Which is not read.
    else:
        files["added_tokens.json"] = {text: backend.token_to_id(text) for text in new}
    if era == "map":
        files["special_tokens_map.json"] = rng.choice([roles, with_flags])
        config |= rng.choice([{}, {"eos_token": bos}, {"additional_special_tokens": ["<image>"]}])
    elif era == "typed":
        config |= {
            role: token | {"__type": "AddedToken"} if isinstance(token, dict) else token
            for role, token in with_flags.items()
        }
    elif era == "plain":
        config |= roles

    named = [{"name": name, "template": TEMPLATE % f"listed {name}"} for name in ("default", "tool_use")]
    if rng.random() < 0.5:
        config["chat_template"] = rng.choice([TEMPLATE % "config", named])
    if rng.random() < 0.3:
        files["chat_template.jinja"] = TEMPLATE % "file"
        if rng.random() < 0.5:
            files["additional_chat_templates/tool_use.jinja"] = TEMPLATE % "named file"
    if rng.random() < 0.95:
        files["tokenizer_config.json"] = {
            key: value for key, value in config.items() if value is not UNSTATED
        }
    return kind, files


class Case(NamedTuple):
    kind: str
    source: Path
    outputs: list[Path]  # From folder to folder, and through a checkpoint.
    model: Path  # What it is to behave like: the source, with any stand-ins named in its config.
    config: dict

    @property
    def has_prefix_option(self):
        is_llamas = self.config.get("tokenizer_class", "").startswith("LlamaTokenizer")
        return is_llamas and self.config.get("add_prefix_space") is not None

    @property
    def is_rebuilt(self):
        """Whether both releases load the source, and build steps of their own for it."""
        return (
            self.has_prefix_option and {"tokenizer.json", "tokenizer.model"} <= contents(self.source).keys()
        )

    @property
    def for_trainers(self):
        """Release 4.41 ignores an add_prefix_space of false, so a copy will not do for it."""
        is_ignored = self.is_rebuilt and not self.config["add_prefix_space"]
        return self.source.with_name("for trainers") if is_ignored else self.outputs[0]


def converted(kind, source):
    direct, checkpoint, back = (source.with_name(name) for name in ("direct", "checkpoint", "back"))
    streamconv.convert(source, direct)
    streamconv.to_easylm(source, checkpoint)
    ends = {"eos_token_id": 2}  # Without an EOS, these templates would have the user asked.
    streamconv.convert(
        checkpoint, back, config=source, tokenizer=source, settings=ends, allow_small_tokenizer=True
    )
    model, config = source, json.loads(contents(source).get("tokenizer_config.json", "{}"))
    if stand_ins := STAND_INS.get(
        (kind, config.get("tokenizer_class", "LlamaTokenizer").removesuffix("Fast"))
    ):
        model = fill(
            source.with_name("model"), contents(source) | {"tokenizer_config.json": stand_ins | config}
        )
    case = Case(kind, source, [direct, back], model, config)
    if case.for_trainers != direct:
        fill(case.for_trainers, load_tokenizer(str(source), Budget(None), for_trainers=True).files(64))
    return case


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    root, found = tmp_path_factory.mktemp("behaviour"), {}
    checkpoint = save(root / "checkpoint", random_params(vocab=ROWS, hidden=16, layers=1))
    streamconv.convert(checkpoint, root / "model", settings=SETTINGS | {"bos_token_id": 1, "eos_token_id": 2})
    (root / "model/streamconv.json").unlink()
    for seed in SEEDS:
        rng = random.Random(seed)
        kind, files = random_tokenizer(rng)
        source = fill(root / str(seed) / "source", contents(root / "model") | files)
        # transformers 5 chooses the tokenizer's class by the model's too. A Mistral's reads no vocab.json.
        if rng.random() < 0.2 and kind != "vocab.json":
            edit(source / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
        found[seed] = converted(kind, source)
    for name in ("add_prefix_space", "added_punctuation"):
        found[name] = converted("prepend", shutil.copytree(CASES / name / "hf", root / name / "source"))
    given = found["add_prefix_space"].source
    saved = shutil.copytree(given, root / "saved by 5/source", ignore=shutil.ignore_patterns("*token*"))
    transformers.AutoTokenizer.from_pretrained(given).save_pretrained(saved)
    found["saved by 5"] = converted("metaspace", saved)
    return found


def probe(environment, folders, **variables):
    command = [TOOLS / environment / "bin/python", ROOT / "tests/support/probe_behaviour.py", *folders]
    variables = os.environ | {"USE_TORCH": "0", "TRANSFORMERS_VERBOSITY": "critical"} | variables
    printed = subprocess.run(
        command, input=json.dumps(TEXTS), text=True, stdout=subprocess.PIPE, env=variables
    )
    return {Path(folder): answers for folder, answers in json.loads(printed.stdout).items()}


@pytest.fixture(scope="module")
def answers(cases):
    """By release, and then by folder. Only the sources and their copies may need protobuf."""
    given = {folder for case in cases.values() for folder in (case.source, case.model)}
    copies = [case.outputs[0] for case in cases.values() if case.is_rebuilt]
    others = {folder for case in cases.values() for folder in (case.outputs[0], case.for_trainers)} - {
        *copies
    }
    return {
        release: probe(f"transformers{release}", [*given, *copies], PYTHONPATH=str(TOOLS / "protobuf"))
        | probe(f"transformers{release}", others)
        for release in ("4.41", "4", "5")
    }


def agreed(answers, folder):
    """A decoded text counts only if its ids agree as well."""
    four, five = (answers[release][folder] or {} for release in ("4", "5"))
    same = {question: answer for question, answer in four.items() if five.get(question, UNSTATED) == answer}
    return {key: answer for key, answer in same.items() if re.sub("^(decoded|plain):", "ids:", key) in same}


def differences(found, wanted):
    return {key: (found.get(key), answer) for key, answer in wanted.items() if found.get(key) != answer}


def expected(answers, case, release):
    four, five = (answers[each][case.model] or {} for each in ("4", "5"))
    same = agreed(answers, case.model)
    if case.is_rebuilt:
        return answers[release][case.model] or {}
    if case.has_prefix_option and "sentencepiece" not in case.kind:  # Only 5 loads it.
        return {key: ids for key, ids in five.items() if key.startswith("ids")}
    if "sentencepiece" not in case.kind or not four:
        return same
    tokens = {text: id for text, id in four["added"].items() if text not in SYMBOLS}
    special = {*four["special"], *four["marked special"]}
    if "image_token" in case.config and "<image>" not in tokens:  # Only 5 adds it, but we do for both.
        tokens["<image>"] = four["size"]
        special.add(four["size"])
    model = (case.source / "tokenizer.model").read_bytes()
    promised = Promised(model, case.config, tokens, special, four["bos"], four["eos"])
    return {key: promised.answer(key, four) for key in four if key in same or key.startswith("ids")}


NAMES = [*SEEDS, "add_prefix_space", "added_punctuation", "saved by 5"]


@pytest.mark.parametrize("name", NAMES)
def test_it_behaves_as_the_source_does(cases, answers, name):
    case = cases[name]
    direct, back = (
        {
            name: data
            for name, data in contents(output).items()
            if any(map(name.__contains__, ("tok", "templ")))
        }
        for output in case.outputs
    )
    assert direct == back
    for release in ("4", "5"):
        found = answers[release][case.outputs[0]]
        assert found, f"transformers {release} cannot load it"
        assert not differences(found, expected(answers, case, release)), release


@pytest.mark.parametrize("name", NAMES)
def test_we_know_its_ids(cases, answers, name):
    output = cases[name].outputs[0]
    ours = load_tokenizer(str(output), Budget(None), stays=True)
    # Release 5 counts Code Llama's <FILL_ME>, which only marks where a text is split.
    marks = ours.config["tokenizer_class"] == "CodeLlamaTokenizer"
    assert ours.size == max(answers["4"][output]["size"], answers["5"][output]["size"] - marks)
    for role in ("bos", "eos", "pad"):
        if (id := agreed(answers, output).get(role)) is not None:
            assert ours.roles[f"{role}_token"] == id


@pytest.mark.parametrize("name", NAMES)
def test_the_trainers_release_gives_the_same_ids(cases, answers, name):
    source, output = cases[name].source, cases[name].for_trainers
    is_source_usable = loads_in_trainers(str(source), Budget(None))
    assert loads_in_trainers(str(output), Budget(None))
    for folder in [output, source] if is_source_usable else [output]:
        wanted = {key: ids for key, ids in agreed(answers, folder).items() if key.startswith(("ids", "chat"))}
        if config_of(folder, "tokenizer_config.json").get("split_special_tokens"):  # 4.41 lacks the option.
            wanted = {key: ids for key, ids in wanted.items() if "<" not in key and "chat ids" not in key}
        found = answers["4.41"][folder]
        assert found, folder.name
        assert not differences(found, wanted), folder.name


def test_the_cases_leave_much_to_compare(cases, answers):
    compared = [len(expected(answers, case, "4")) for case in cases.values()]
    assert sum(compared) > 45 * len(cases)
    usable = [loads_in_trainers(str(case.source), Budget(None)) for case in cases.values()]
    assert len(cases) / 10 < sum(usable) < len(cases) / 2
    assert len(agreed(answers, cases["add_prefix_space"].source)) > 80
