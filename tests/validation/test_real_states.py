"""A large decoder's probes hold the cache that it computes itself."""

import numpy as np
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
