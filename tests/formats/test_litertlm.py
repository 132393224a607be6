"""Bundles, in LiteRT-LM's engine and against onnxruntime and Jinja2."""

import json
import os
import string
from dataclasses import replace

import numpy as np
import pytest
from support import ALBERT, command, write
from tiny_decoders import VOCABULARY, all_logits, write_decoder

from onnxtf_shapefix import BadInputError, ConversionError, convert, validate
from onnxtf_shapefix.formats.litertlm import bundle, text_check, writer
from onnxtf_shapefix.formats.litertlm.engine import CpuEngine
from onnxtf_shapefix.formats.litertlm.template import translate
from onnxtf_shapefix.generation.settings import read_text_settings
from onnxtf_shapefix.generation.text import TextTokenizer, render_chat
from onnxtf_shapefix.options import Options
from onnxtf_shapefix.tflite.flatbuffer import LiteModel

PIECES = ["<s>", "</s>", *string.ascii_lowercase, *" \n[]:.?!,'\"0123456789H"]
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.get('role')[0] }}:{{ m.content[:3].lower() + eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}[a:{% endif %}"
)
MESSAGES = [
    {"role": "system", "content": " Be brief.\n"},
    {"role": "user", "content": "a.b c"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\n Yes."},
    {"role": "user", "content": 'é "x"\\ 🙂'},
]
# Each is the body of a loop over the messages.
TEMPLATES = [
    "{{ m.role + ': ' + m['content'] }} {{ m.get('name', 'nobody') }}",
    "{{ m.content.split('</think>')[-1].lstrip('\\n') }}|{{ m.content.rstrip('\\n.') }}|{{ m.content.strip() }}",
    "{{ m.content.lstrip() }}|{{ m.content.rstrip() }}|{{ m.content.split()[0] }}|{{ m.content.split(' ', 1)[-1] }}",
    "{{ '-'.join([m.role.upper(), m.role.title()]) }}{{ m.content.replace('.', ',') }}{{ m.content.count('.') }}",
    "{% if m.content.startswith(('<t', 'a')) and not m.content.endswith('c') %}A"
    "{% elif 1 < loop.index < 4 %}B{% endif %}",
    "Call text.strip() or x.split(' ') on {% raw %}{{ braces }}{% endraw %}",
    "{% if m.role == 'system' %}{% continue %}{% endif %}{{ m.role }}{% if loop.index0 == 2 %}{% break %}{% endif %}!",
    "\n  {%- generation -%}\n  {{ m.content|trim|tojson(ensure_ascii=False) }}\n  {% endgeneration %}\n",
    "{% macro tag(name, end='>') %}<{{ name ~ end }}{% endmacro %}{{ tag(m.role) }}{{ tag('x', end='/>') }}",
    "{% set ns = namespace(n=-1) %}{% for o in messages[::-1] if o.role != 'user' %}{% set ns.n = ns.n + 2 %}"
    "{% endfor %}{{ ns.n // 2 }}{{ 'x' if ns.n % 2 }}{{ {'user': 'U'}.get(m.role, '?') }}",
    "{% set said %}{{ m.role }}{% endset %}{% for k, v in {'a': said}.items() %}{{ k }}={{ v }}{% endfor %}",
    "{% if tools %}{{ '{}'.format(tools) }}{% endif %}{{ 'none' if tools is none }}{{ m.content.find('b') }}",
    "{{ messages|selectattr('role', 'equalto', 'user')|map(attribute='role')|join(',') }}{{ eos_token }}",
]


def write_text_files(folder, template=CHAT, **changes):
    added = [
        {"id": number, "content": piece, "special": True}
        | dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        for number, piece in enumerate(PIECES[:2])
    ]
    start, text = {"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    tokenizer = {
        "version": "1.0",
        "added_tokens": added,
        "truncation": {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [start, text],
            "pair": [start, text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Fuse"},
        "model": {"type": "BPE", "vocab": {piece: n for n, piece in enumerate(PIECES)}, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer | changes), encoding="utf-8-sig")
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return read_text_settings(folder / "tokenizer.json")


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    path, settings = write_decoder(folder, "alibi from the end"), write_text_files(folder)
    [check] = convert(path, folder / "out", to="litertlm", static_lengths=[8]).artifacts
    return path, settings, folder / "out" / "model.litertlm", check


def test_a_bundle_passes_in_the_engine_and_its_code_runs(converted, capsys, tmp_path):
    assert len(PIECES) == VOCABULARY
    *_, path, check = converted
    assert check.verdict == "passed"
    assert {"text in the engine", "in LiteRT-LM"} <= {result.name for result in check.checks}
    exec(check.usage.replace("backend=", 'cache_dir=":nocache", backend='))
    assert capsys.readouterr().out.endswith("\n")


def test_the_engine_reads_padded_chunks_anywhere_up_to_the_end_of_the_cache(converted):
    model, _, path, _ = converted
    engine, ids = CpuEngine(path, Options()), [0, *np.random.default_rng(0).integers(2, VOCABULARY, 39).tolist()]
    logits = all_logits(model, ids).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(39), ids[1:]]
    text = "".join(PIECES[token] for token in ids[1:])  # the engine adds the start token
    for parts in ([text[:2], text[2:13]], [text[:30], text[30:33], text[33:35]]):
        read = len("".join(parts))
        np.testing.assert_allclose(engine.score(parts, text[read:]), expected[read:], 1e-4, 1e-4)


@pytest.fixture(scope="module")
def with_long_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    path = write_decoder(folder, "alibi by key", positions=320)
    write_text_files(folder)
    return path, convert(path, folder / "out", to="litertlm", static_lengths=[8]).artifacts[0], folder / "out"


def test_the_engine_attends_rightly_to_the_filled_part(with_long_cache):
    model, check, folder = with_long_cache
    assert check.verdict == "passed"
    ids = [0, *np.random.default_rng(0).integers(2, VOCABULARY, 300).tolist()]
    logits = all_logits(model, ids).astype(np.float64)
    expected = (logits - np.log(np.exp(logits).sum(1, keepdims=True)))[np.arange(300), ids[1:]]
    engine, text = CpuEngine(folder / "model.litertlm", Options()), "".join(PIECES[token] for token in ids[1:])
    for read in (50, 200):
        np.testing.assert_allclose(engine.score([text[:read]], text[read:]), expected[read:], 1e-4, 1e-4)


def test_a_state_is_read_before_the_engine_overwrites_it(tmp_path):
    """The logits need the old state after the new one is made."""
    graph = f"""g (int64[n, s] ids, float[n, 1, 4] past_sum)
        => (float[n, s, {VOCABULARY}] logits, float[n, 1, 4] present_sum) <int64 axis = {{1}}, int64[1] one = {{1}}> {{
        x = Gather(table, ids) total = ReduceSum(x, one) present_sum = Add(past_sum, total) sums = CumSum(x, axis)
        before = Sub(present_sum, total)
        gain = Sub(present_sum, past_sum) rest = Sub(gain, total) a = Add(sums, before) h = Add(a, rest)
        logits = MatMul(h, head) }}"""
    path = write(tmp_path, graph, table=(VOCABULARY, 4), head=(4, VOCABULARY))
    write_text_files(tmp_path)
    [check] = convert(path, tmp_path / "out", to="litertlm", static_lengths=[8], cache_length=32).artifacts
    assert ("in LiteRT-LM", "passed") in {(result.name, result.verdict) for result in check.checks}


def test_generate_chats_as_onnxruntime_does(converted):
    model, settings, path, _ = converted
    tokenizer = TextTokenizer(settings.tokenizer)
    ids = tokenizer.encode(render_chat(settings, [{"role": "user", "content": "hi"}]), add_special_tokens=False)
    prompt = len(ids)
    while len(ids) < prompt + 6 and (token := int(all_logits(model, ids)[-1].argmax())) != 1:
        ids.append(token)
    done = command("generate", "-m", path.parent, "hi", "--max-tokens", 6)
    assert done.stdout == "".join(PIECES[token] for token in ids[prompt:]) + "\n"
    assert not list(path.parent.glob("*cache*"))


def test_a_later_turn_starts_with_what_follows_the_stop_token(converted):
    with CpuEngine(converted[2], Options()).engine.create_conversation(max_output_tokens=2) as conversation:
        conversation.send_message("hi")
        assert conversation.render_message_to_string("ho") == "\n[u:ho</s>\n[a:"


@pytest.mark.parametrize("body", TEMPLATES)
def test_a_template_gives_the_text_that_jinja2_gives(converted, body):
    _, settings, path, _ = converted
    settings = replace(settings, chat_template=f"{{% for m in messages %}}{body}{{% endfor %}}.")
    engine = CpuEngine(path, Options()).engine
    with engine.create_conversation(messages=MESSAGES[:-1], chat_template=translate(settings, None)[0]) as conversation:
        assert conversation.render_message_to_string(MESSAGES[-1]) == render_chat(settings, MESSAGES)


@pytest.mark.parametrize(
    ("files", "error", "message"),
    [
        ({"version": "2.0"}, BadInputError, "has version 2.0, on which LiteRT-LM aborts"),
        ({"template": "{% if %}"}, BadInputError, "chat template failed"),
        ({"template": "{{ '{}'.format(messages[0].content) }}"}, ConversionError, "uses the method format"),
        ({"template": "{{ messages[0].content|wordwrap }}"}, ConversionError, "chat template fails .*wordwrap"),
    ],
)
def test_text_files_that_the_engine_cannot_take_are_refused_beforehand(tmp_path, files, error, message):
    with pytest.raises(error, match=message):
        parts, _ = writer._text_parts(write_text_files(tmp_path, **files))
        text_check.require_working_text(parts, tmp_path, Options())


def repacked(converted, folder, edit):
    """The bundle again, after `edit(folder)` of its contents."""
    _, settings, path, _ = converted
    bundle.unpack(path, folder)
    parts = edit(folder, writer._text_parts(settings)[0])
    bundle.pack(folder, parts, folder / "model.litertlm")
    return folder / "model.litertlm"


def test_the_same_contents_give_the_same_bytes(converted, tmp_path):
    assert repacked(converted, tmp_path, lambda folder, parts: parts).read_bytes() == converted[2].read_bytes()


def test_a_cut_bundle_is_a_bad_file(converted, tmp_path):
    (tmp_path / "cut.litertlm").write_bytes(converted[2].read_bytes()[:40000])
    with pytest.raises(BadInputError, match="is not a whole LiteRT-LM bundle"):
        bundle.unpack(tmp_path / "cut.litertlm", tmp_path)


def _swap_caches_of_prefill(folder, parts):
    """Only the engine goes by the signatures' names, so only it shows this."""
    lite = LiteModel.read(folder / "model.tflite")
    first, second = lite.model.signatureDefs[-1].outputs
    first.name, second.name = second.name, first.name
    lite.write(folder / "edited")
    (folder / "edited").replace(folder / "model.tflite")
    return parts


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (_swap_caches_of_prefill, "a log-probability is off by"),
        (lambda folder, parts: replace(parts, start=None), "its chat template gives"),
    ],
)
def test_validate_fails_a_wrong_bundle(converted, tmp_path, edit, reason):
    [check] = validate(converted[0], repacked(converted, tmp_path, edit)).artifacts
    assert check.verdict == "failed"
    assert reason in check.reason


@pytest.mark.heavy
def test_an_encoder_is_refused(tmp_path):
    with pytest.raises(ConversionError, match="LiteRT-LM runs decoders with a cache"):
        convert(ALBERT, tmp_path, to="litertlm")


@pytest.mark.skipif(not os.environ.get("SHAPEFIX_GPU"), reason="run it with scripts/test_gpu")
def test_the_engine_runs_it_on_the_accelerator(converted, with_long_cache):
    for check in (converted[3], with_long_cache[1]):
        verdicts = {result.name: result.verdict for result in check.checks}
        assert verdicts["in LiteRT-LM's GPU backend in float16"] == "passed"
