"""The end of a turn in the real chat templates that trl ships, against what transformers renders."""

import re

from transformers.utils.chat_template_utils import render_jinja_template

from streamconv.tokenizer.turns import find_turn_ends, may_write_any
from tests.support import TOOLS

TEMPLATES = {path.stem: path.read_text() for path in (TOOLS / "trl/trl/chat_templates").glob("*.jinja")}
TOKEN = re.compile(r"<[^<>\s'\"{}]{1,40}>")
EOS = "<base-eos>"


def after_the_answer(template, *later):
    """Some templates want a message's content as a text, and others as a list of parts."""
    for form in (lambda text: text, lambda text: [{"type": "text", "text": text}]):
        turns = zip(("user", "assistant", "user"), ("Question", "ANSWER", *later), strict=False)
        chat = [{"role": role, "content": form(text)} for role, text in turns]
        try:
            (text,), _ = render_jinja_template(
                [chat], chat_template=template, bos_token="<bos>", eos_token=EOS
            )
        except Exception:
            continue
        if "ANSWER" in text and "'text'" not in text:
            return text.partition("ANSWER")[2]
    raise AssertionError("the template renders neither form")


def test_generation_stops_right_after_the_answer_or_the_user_is_asked():
    """As with a base model's tokenizer, which has the template's tokens, but another EOS."""
    unknown = set()
    for name, template in TEMPLATES.items():
        tokens = [EOS, *sorted(set(TOKEN.findall(template)))]
        ends = [
            tokens[id] for id in find_turn_ends(template, {text: id for id, text in enumerate(tokens)}, 0, [])
        ]
        if not ends:
            unknown.add(name)
            continue
        for following in (after_the_answer(template), after_the_answer(template, "Again")):
            following = following.removeprefix("<|END_RESPONSE|>")  # Command R writes two tokens.
            assert following.lstrip().startswith((EOS, *ends)), name
        # It must not stop before the answer, as it would at a token that opens the model's turn.
        assert set(ends) <= {"<|eom_id|>", *TOKEN.findall(after_the_answer(template, "Again"))[:2]}, name
    assert len(TEMPLATES) > 200
    assert len(unknown) < len(TEMPLATES) / 5
    assert not [name for name in unknown if name.startswith(("llama", "gemma", "mistral", "olmo", "qwen"))]


def test_a_template_that_writes_a_token_after_the_answer_is_never_taken_for_plain():
    for name, template in TEMPLATES.items():
        written = set(TOKEN.findall(after_the_answer(template, "Again"))) - {EOS, "<bos>"}
        assert not written or may_write_any(template, written), name
