"""The random operators in each runtime, judged by their statistics."""

import numpy as np
import pytest
from support import fixed, in_process, write

NOISE = """g (float[n, 500] x, float[n, 4] logits)
    => (float[n, 500] a, float[n, 500] b, float[n, 500] seeded, float[n, 500] u, float[40, 500] table,
        float[40, 500] flat, float[n, 500] coins, int64[n, 500] picks) {
    a = RandomNormalLike<mean=3.0, scale=2.0>(x)
    b = RandomNormalLike<mean=3.0, scale=2.0>(x)
    seeded = RandomNormalLike<seed=0.0>(x)
    u = RandomUniformLike<low=-2.0, high=4.0>(x)
    table = RandomNormal<shape=[40, 500]>()
    flat = RandomUniform<shape=[40, 500]>()
    coins = Bernoulli(x)
    picks = Multinomial<sample_size=500, dtype=7>(logits)
}"""
# Each bound is over six standard errors of 20,000 draws.
MOMENTS = {
    "a": (3, 2),
    "seeded": (0, 1),
    "u": (1, 3**0.5),
    "table": (0, 1),
    "flat": (0.5, 12**-0.5),
    "coins": (0.2, 0.4),
}
CHANCES = np.array([0.1, 0.6, 0.3, 0])


def feed(rows):
    logits = np.append(np.log(CHANCES[:3]) + 50, -np.inf)
    return {"x": np.full((rows, 500), 0.2, np.float32), "logits": np.tile(logits, (rows, 1)).astype(np.float32)}


def test_noise_has_its_distribution_and_is_fresh(tmp_path, runtime):
    run = in_process(fixed(write(tmp_path, NOISE)), runtime, tmp_path)
    assert run(feed(1))["a"].shape == (1, 500)
    first, second = run(feed(40)), run(feed(40))
    for name, (mean, deviation) in MOMENTS.items():
        assert first[name].shape == (40, 500)
        assert (first[name].mean(), first[name].std()) == pytest.approx((mean, deviation), abs=deviation / 20), name
    assert -2 <= first["u"].min() and first["u"].max() <= 4
    assert np.bincount(first["picks"].ravel(), minlength=4) / 20_000 == pytest.approx(CHANCES, abs=0.025)
    assert first["picks"].max() == 2
    for one, other in [(first["a"], first["b"]), *((first[name], second[name]) for name in first)]:
        assert abs(np.corrcoef(one.ravel(), other.ravel())[0, 1]) < 0.05
