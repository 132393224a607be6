"""The pipeline's planning, writing and checking, with TensorFlow in this process, which saves loading it each time."""

from support import open_runner

from onnxtf_shapefix.formats import format_named
from onnxtf_shapefix.formats.job import Job
from onnxtf_shapefix.ir.signature import signature_of
from onnxtf_shapefix.onnx_io.exporter import pack
from onnxtf_shapefix.options import make_options
from onnxtf_shapefix.pipeline import make_baseline
from onnxtf_shapefix.preparing import prepare
from onnxtf_shapefix.quantise.plan import Plan
from onnxtf_shapefix.quantise.precision import reducible_weights
from onnxtf_shapefix.runtime.worker import Worker
from onnxtf_shapefix.search.precision import plan_precision
from onnxtf_shapefix.tflite.flatbuffer import LiteModel
from onnxtf_shapefix.validation.quantised.dequantised_copies import Copy, write_copy
from onnxtf_shapefix.validation.validator import Conversion, Validator


class Converted:
    def __init__(self, path, planned=False, **settings):
        options, self.folder = make_options({"to": "tflite", **settings}), path.parent
        prepared, format = prepare(path, options), format_named(options.to[0])
        fixed = prepared.fixed(options)[0]
        self.baseline = make_baseline(prepared, options, self.folder)
        self.plan = plan_precision(fixed, [format], options, lambda: self.baseline) if planned else Plan()
        signature, reducible = signature_of(fixed), reducible_weights(prepared.original)
        job = Job(pack(fixed), signature, self.folder, "model", options, reducible, plan=self.plan)
        self.artifacts = format.writers[0].function(job)
        self.artifact = self.artifacts[-1]
        self.conversion = Conversion(fixed, signature, None, self.folder / "failed", None)

    def check(self):
        worker = Worker(self.folder)
        try:
            return Validator(self.baseline).check(self.artifact, worker, self.conversion)
        finally:
            worker.stop()

    def check_with(self, plant):
        """Check the file with a fault planted in it, and put it right again."""
        right = self.artifact.path.read_bytes()
        plant(lite := self.read())
        lite.write(self.artifact.path)
        try:
            return self.check()
        finally:
            self.artifact.path.write_bytes(right)

    def read(self):
        return LiteModel(self.artifact.path.read_bytes())

    def stored(self, kind):
        return [tuple(tensor.dims) for tensor in self.read().main.tensors if tensor.type == kind]

    def run(self, feed):
        return open_runner("tflite", self.artifact.path).run(feed)

    def as_floats(self):
        """Return a function that runs what the file's integers say, without the kernels' rounding of activations."""
        write_copy(self.artifact.path, self.artifact.source_weights, Copy.DEQUANTISED, self.folder / "floats.tflite")
        return open_runner("tflite", self.folder / "floats.tflite").run
