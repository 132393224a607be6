"""Generating from converted decoders, against greedy decoding in onnxruntime."""

import shutil
from collections import Counter

import numpy as np
import pytest
from greedy import greedy, open_onnx
from support import ALBERT, GPT2, GPT2_CACHE, fixed, in_process, normal, session, write
from tiny_decoders import all_logits, write_decoder

from onnxtf_shapefix import BadInputError, Generator, convert
from onnxtf_shapefix.generation.sampling import sample

PROMPT = list(b"Hi there")
ENCODER = """g (int64[n, m] input_ids, int64[n, m] attention_mask) => (float[n, m, 8] states) {
    e = Gather(words, input_ids) f = Cast<to=1>(attention_mask) u = Unsqueeze(f, two) states = Mul(e, u) }"""
# No name follows a convention, so only the graph can tell what each input is for.
DECODER = """g (int64[n, seq] a, float[n, m, 8] b, float[n, past, 8] c) => (float[n, seq, 20] d, float[n, ?, 8] e) {
    x = Gather(words, a) e = Concat<axis=1>(c, x) mean = ReduceMean(b, one) all = Add(e, mean)
    t = Transpose<perm=[0, 2, 1]>(all)
    s = MatMul(x, t) p = Softmax(s) o = MatMul(p, all) d = MatMul(o, head) }"""


@pytest.fixture(scope="module")
def lite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder")
    in_process(fixed(GPT2_CACHE), "tflite", folder)
    return folder / "model_float32.tflite"


@pytest.mark.parametrize(("model", "runtime"), [(GPT2_CACHE, "saved_model"), (GPT2, "tflite")])
def test_it_gives_onnxruntimes_tokens(tmp_path, model, runtime):
    in_process(fixed(model), runtime, tmp_path)
    generator = Generator(next(tmp_path.glob("*.tflite"), tmp_path))
    for _ in range(2):
        assert list(generator.generate(PROMPT, 10)) == greedy(*open_onnx(model), PROMPT, 10)


def test_a_static_decoder_serves_two_texts_at_once(tmp_path):
    convert(GPT2_CACHE, tmp_path, to="tflite_static", static_lengths=[4], validate=False)
    generator, prompts = Generator(tmp_path), (PROMPT, PROMPT[::-1])
    steps = zip(*(generator.generate(prompt, 6) for prompt in prompts), strict=True)
    assert [list(ids) for ids in zip(*steps, strict=True)] == [greedy(*open_onnx(GPT2_CACHE), p, 6) for p in prompts]


def test_stop_tokens_seeds_and_the_bound(lite):
    generator = Generator(lite)
    sampled = list(generator.generate(PROMPT, 12, temperature=2, seed=1))
    assert sampled != list(generator.generate(PROMPT, 12, temperature=2, seed=2))
    stopped = list(generator.generate(PROMPT, 12, temperature=2, seed=1, stop=[sampled[5]]))
    assert stopped == sampled[: sampled.index(sampled[5])]
    with pytest.raises(BadInputError, match="refuses a text of 65 tokens"):
        list(generator.generate([1] * 62, 9))
    with pytest.raises(BadInputError, match="Encode the text"):
        generator.generate("text")


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    random, logits = np.random.default_rng(0), np.log([0.05, 0.5, 0.15, 0.3])
    counts = Counter(sample(logits, 1.0, 0.7, random) for _ in range(2000))
    assert set(counts) == {1, 3} and counts[1] / 2000 == pytest.approx(5 / 8, abs=0.03)


def test_an_encoder_and_a_decoder_with_unconventional_names(tmp_path):
    encoder = write(tmp_path, ENCODER, words=normal(30, 8), two=[2]).rename(tmp_path / "encoder.onnx")
    decoder = write(tmp_path, DECODER, words=normal(20, 8), head=(8, 20), one=[1])
    [artifact] = convert(decoder, tmp_path / "out", to="onnx", validate=False).artifacts
    source, expected, cache = np.array([[4, 9, 2]]), [0], np.zeros((1, 0, 8), np.float32)
    states = session(encoder)({"input_ids": source, "attention_mask": np.ones_like(source)})["states"]
    for _ in range(6):
        logits, cache = session(decoder)({"a": np.array([expected[-1:]]), "b": states, "c": cache}).values()
        expected.append(logits.argmax())
    assert list(Generator(artifact.path, encoder).generate([0], 6, source=source[0])) == expected[1:]
    with pytest.raises(BadInputError, match="Give the encoder too"):
        Generator(artifact.path)


def test_caches_are_paired_by_the_graph_and_never_by_their_order(tmp_path):
    path = write_decoder(tmp_path, "alibi by key")
    report = convert(path, tmp_path / "out", to="onnx", generate=8)
    assert [output.continues for output in report.inspection.outputs] == [None, "c1", "c0"]
    text = [3, 1, 4, *Generator(report.artifacts[0].path).generate([3, 1, 4], 12)]
    assert all_logits(path, text[:-1]).argmax(1).tolist()[2:] == text[3:]


def test_an_encoder_is_no_decoder(tmp_path):
    with pytest.raises(BadInputError, match="needs a decoder"):
        Generator(shutil.copy(ALBERT, tmp_path))
