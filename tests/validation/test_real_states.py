"""A large decoder's probes hold the cache that it computes itself."""

import numpy as np
import onnx
import pytest
from support import session
from tiny_decoders import write_decoder

from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.pipeline import make_baseline
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.validation.probes.sizes import Choice


@pytest.mark.parametrize(("positions", "is_real"), [(200, False), (140_000, True)])
def test_a_large_decoder_is_probed_with_its_own_cache(tmp_path, positions, is_real):
    path, options = write_decoder(tmp_path, "blocks", positions), make_options({})
    [scenario] = make_baseline(prepare(path, options), options, tmp_path).scenarios
    prompt = scenario.probe(Choice({"n": 1, "s": 61, "p": 0}, "")).feed
    real = np.tile(session(path)(prompt)["d0"], (2, 1, 2, 1))
    cache = scenario.probe(Choice({"n": 2, "s": 1, "p": 122}, "")).feed["c0"]
    assert np.allclose(cache, real, rtol=0.25, atol=0) == is_real
    assert len(np.unique(cache)) > 0.99 * cache.size  # so that a mixed-up row or place shows


@pytest.mark.parametrize(("gain", "scale"), [(1, 1), (6, 0.5), (100_000, 1)])
def test_random_encoder_states_are_halved_only_while_that_steadies_the_logits(tmp_path, gain, scale):
    """The logits turn with the square of the states, so halving these makes them a quarter as sensitive."""
    decoder, node = onnx.load(path := write_decoder(tmp_path, "blocks", 140_000)), onnx.helper.make_node
    decoder.graph.input.append(onnx.helper.make_tensor_value_info("encoder_hidden_states", 1, ["n", "frames", 16]))
    constants = {"over_frames": np.array([1]), "gain": np.float32(gain)}
    decoder.graph.initializer.extend(onnx.numpy_helper.from_array(value, name) for name, value in constants.items())
    last = decoder.graph.node.pop()
    decoder.graph.node.extend([
        node("Mul", ["encoder_hidden_states"] * 2, ["squares"]),
        node("ReduceMean", ["squares", "over_frames"], ["power"]),
        node("Mul", ["power", "gain"], ["angle"]), node("Sin", ["angle"], ["heard"]),
        node("Mul", [last.input[0], "heard"], ["both"]), node("MatMul", ["both", last.input[1]], last.output),
    ])  # fmt: skip
    onnx.save(decoder, path)
    options = make_options({})
    [scenario] = make_baseline(prepare(path, options), options, tmp_path).scenarios
    states = scenario.probe(Choice({"n": 2, "s": 1, "p": 3, "frames": 100}, "")).feed["encoder_hidden_states"]
    assert states.std() == pytest.approx(scale, rel=0.1)
