"""The cases that tests/js/drivers.test.mjs runs on the JavaScript drivers."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from onnxtf_shapefix.formats.tflite_static.decoder import choose_chunk
from onnxtf_shapefix.formats.tflite_static.manifest import evaluate
from onnxtf_shapefix.generation.sampling import apply_rules, sample
from onnxtf_shapefix.generation.settings import TextSettings, TokenRules
from onnxtf_shapefix.generation.text import TextTokenizer, render_chat, stream_text

pytestmark = pytest.mark.quick
CASES = json.loads(Path(__file__).with_name("driver_cases.json").read_bytes())


def each(kind):
    cases = [pytest.param(SimpleNamespace(**case), id=case["name"]) for case in CASES[kind]]
    return pytest.mark.parametrize("case", cases)


@each("chunks")
def test_chunks(case):
    assert choose_chunk(case.count, case.room, case.chunks, case.may_pad) == case.expected


@each("sizes")
def test_sizes(case):
    assert evaluate(case.size, case.sizes) == case.expected


@each("samples")
def test_samples(case):
    random = SimpleNamespace(random=lambda: case.draw)
    assert sample(np.log(case.probabilities), case.temperature, case.top_p, random) == case.expected


@each("rules")
def test_rules(case):
    allowed = apply_rules(np.array(case.logits), TokenRules(**case.rules), case.prompt, case.generated)
    assert [None if logit == -np.inf else logit for logit in allowed] == case.expected


@each("chats")
def test_chats(case):
    settings = TextSettings(Path(), chat_template=case.template, special_tokens=case.special_tokens)
    assert render_chat(settings, case.messages) == case.expected


@each("streams")
def test_streams(case, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(CASES["tokenizer"]))
    tokenizer = TextTokenizer(tmp_path / "tokenizer.json")
    assert list(stream_text(tokenizer, case.ids, case.context, case.clean_up_spaces)) == case.expected
