"""An error that is mostly one number is sampled again before it fails a file."""

import numpy as np
import pytest
from support import normal, write

from onnxtf_shapefix import ValidationError, convert
from onnxtf_shapefix.validation.quantised import integer_file

pytestmark = pytest.mark.heavy

LAST_ROW = """g (float[1, seq, 64] x) => (float[1, 64] y) <int64 last = {-1}> {
    row = Gather<axis = 1>(x, last) product = MatMul(row, w) y = Add(product, bias) }"""


@pytest.mark.parametrize("samples_again", [True, False])
def test_a_shift_of_a_whole_row_is_not_judged_by_one_sample(tmp_path, monkeypatch, samples_again):
    # In a deep model the simulation soon rounds otherwise than the kernels. Another grid does that in one layer.
    monkeypatch.setattr(integer_file, "KERNEL_STEPS", 251)
    equal_columns = np.tile(np.sign(normal(64, 1)), 64)
    path = write(tmp_path, LAST_ROW, w=equal_columns, bias=np.zeros(64, np.float32))
    settings = {"to": "tflite", "weights": "int8", "lengths": list(range(1, 60))}
    if samples_again:
        assert convert(path, tmp_path / "out", **settings).verdict == "passed"
    else:
        monkeypatch.setattr(integer_file, "_OTHER_STEPS", ())
        with pytest.raises(ValidationError, match="where rounding accounts for"):
            convert(path, tmp_path / "out", **settings)
