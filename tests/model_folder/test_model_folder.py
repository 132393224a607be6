"""A downloaded folder is one model: the right graphs are taken, and a pair lands whole or not at all."""

import json

import numpy as np
import onnx
import pytest
from example_page import write_tokenizer
from support import command, normal, session, write
from tiny_decoders import write_decoder

from onnxtf_shapefix import BadInputError, Generator, ValidationError, convert, inspect, pipeline
from onnxtf_shapefix.model_folder.selection import select_graphs
from onnxtf_shapefix.model_folder.sizes import sizes_from_configs
from onnxtf_shapefix.onnx_io.reading import load
from onnxtf_shapefix.validation.reference import real_states

GENAI = json.dumps({"model": {"decoder": {"filename": "phi.onnx"}}})
ENCODER = """g (float[n, 4, frames] input_features) => (float[n, frames, 16] last_hidden_state) {
    by_frame = Transpose<perm=[0, 2, 1]>(input_features) last_hidden_state = MatMul(by_frame, w) }"""


def lay_out(folder, files):
    """A number is a file's size in megabytes; the file is sparse."""
    for name, content in files.items():
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            file.write(content) if isinstance(content, str) else file.truncate(content * 10**6)
    return folder


def hub(*names, size=1):
    return {"config.json": "{}"} | {f"onnx/{name}.onnx": size for name in names}


CHAT = hub("model", "model_fp16", "model_q4", "model_q4f16", "model_quantized", "model_bnb4")
LARGE = CHAT | {"onnx/model.onnx_data": 540}
PAIR = hub(*(f"{name}{suffix}" for suffix in ("", "_quantized") for name in (
    "encoder_model", "decoder_model", "decoder_model_merged", "decoder_with_past_model")))  # fmt: skip
NESTED = {"config.json": "{}"} | {
    f"{home}/{name}": content
    for home in ("cuda/cuda-fp16", "cpu_and_mobile/cpu-int4")
    for name, content in (("genai_config.json", GENAI), ("phi.onnx", 1))
}
CACHE = {"refs/main": "bbb\n"} | {
    f"snapshots/{commit}/{name}": content for commit in ("bbb", "ccc") for name, content in hub("model").items()
}


@pytest.mark.parametrize(
    ("files", "variant", "for_devices", "taken"),
    [
        (CHAT, None, True, "onnx/model.onnx, as the most accurate variant; --variant takes another: fp16, q4,"),
        (LARGE, None, False, "onnx/model.onnx, as the most"),
        (LARGE, None, True, "onnx/model_q4.onnx, since fp32 is 541 MB"),
        (LARGE, "fp32", True, "onnx/model.onnx"),
        (CHAT, "q8", False, "onnx/model_quantized.onnx"),
        (hub("model_O2", "model_O4", "model_qint8_arm64"), None, False, "onnx/model_O2.onnx, as"),
        (PAIR, None, True, "onnx/encoder_model.onnx and onnx/decoder_model_merged.onnx, as"),
        (PAIR, "quantized", True, "onnx/encoder_model_quantized.onnx and onnx/decoder_model_merged_quantized.onnx"),
        ({"config.json": "{}", "Bert.ONNX": 1}, None, False, "Bert.ONNX"),
        ({"genai_config.json": GENAI, "phi.onnx": 1, "other.onnx": 1}, None, False, "phi.onnx"),
        (NESTED, None, False, "cpu_and_mobile/cpu-int4/phi.onnx"),
        (CACHE, None, False, "onnx/model.onnx"),
    ],
)
def test_the_graphs_that_suit_the_target_are_taken(tmp_path, files, variant, for_devices, taken):
    selection = select_graphs(lay_out(tmp_path, files), variant, for_devices)
    assert selection.notes[0].startswith(f"took {taken}") and len(selection.notes) == 1
    assert "ccc" not in selection.main.parts[-3:]


def test_what_is_left_out_or_missing_is_named(tmp_path):
    lay_out(tmp_path, hub("decoder_model_merged", "decoder_model_merged_q4", "embed_tokens", "vision_encoder"))
    assert select_graphs(tmp_path, None, False).notes[1].startswith("left out vision_encoder;")
    with pytest.raises(BadInputError, match="no variant 'q2'. Give --variant one of: fp32, q4."):
        select_graphs(tmp_path, "q2", False)
    with pytest.raises(BadInputError, match="is no folder"):
        select_graphs(tmp_path / "onnx/embed_tokens.onnx", "q4", False)


@pytest.mark.parametrize(
    ("preprocessor", "shape"),
    [
        ({"size": {"height": 384, "width": 256}}, [-1, 3, 384, 256]),
        ({"size": {"shortest_edge": 256}, "crop_size": 224, "do_center_crop": True}, [-1, 3, 224, 224]),
        ({"size": {"shortest_edge": 800}}, [-1, 3, -1, -1]),
    ],
)
def test_an_image_has_its_preprocessors_size(tmp_path, preprocessor, shape):
    path = write(tmp_path, "g (float[n, c, h, w] pixel_values) => (float[n, c, h, w] y) { y = Relu(pixel_values) }")
    (tmp_path / "preprocessor_config.json").write_text("\ufeff" + json.dumps(preprocessor), "utf-8")
    assert sizes_from_configs(load(path), path) == {"pixel_values": shape}


@pytest.fixture
def speech(tmp_path):
    """An encoder and a decoder in Optimum's layout. The states have no mask, as Whisper's."""
    (folder := tmp_path / "speech").mkdir()
    write(folder, ENCODER, w=(4, 16)).rename(folder / "encoder_model.onnx")
    decoder = onnx.load(path := write_decoder(folder, "alibi by key"))
    node = onnx.helper.make_node
    decoder.graph.input.append(onnx.helper.make_tensor_value_info("encoder_hidden_states", 1, ["n", "frames", 16]))
    decoder.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "over_frames"))
    last = decoder.graph.node.pop()
    decoder.graph.node.extend([
        node("ReduceMax", ["encoder_hidden_states", "over_frames"], ["heard"]),
        node("Mul", [last.input[0], "heard"], ["both"]), node("MatMul", ["both", last.input[1]], last.output),
    ])  # fmt: skip
    onnx.save(decoder, folder / "decoder_model_merged.onnx")
    path.unlink()
    write_tokenizer(folder)
    configs = {"config.json": {"decoder_start_token_id": 3}, "preprocessor_config.json": {"nb_max_frames": 6}}
    return lay_out(folder, {name: json.dumps(config) for name, config in configs.items()})


def greedy(folder, features, count):
    states = session(folder / "encoder_model.onnx")({"input_features": features})["last_hidden_state"]
    run, ids, empty = session(folder / "decoder_model_merged.onnx"), [3], np.zeros((1, 2, 0, 4), np.float32)
    for _ in range(count):
        logits = run({"x": np.array([ids]), "c0": empty, "c1": empty, "encoder_hidden_states": states})["y"]
        ids.append(int(logits[0, -1].argmax()))
    return ids[1:]


def test_a_pair_lands_whole_or_not_at_all(speech, tmp_path, monkeypatch):
    out = tmp_path / "out"
    with pytest.raises(BadInputError, match="-ois is about one graph"):
        convert(speech, out, input_shapes={"x": [1, 1]})
    with pytest.raises(BadInputError, match="has an encoder and a decoder. Give -i .*encoder_model.onnx or"):
        inspect(speech)
    pack = pipeline.pack

    def with_a_wrong_decoder(model):
        for node in model.graph.nodes:
            node.op = "ReduceMin" if node.op == "ReduceMax" else node.op
        return pack(model)

    with monkeypatch.context() as patch, pytest.raises(ValidationError, match="failed: in the decoder, at .*y: off by"):
        patch.setattr(pipeline, "pack", with_a_wrong_decoder)
        convert(speech, out, to="onnx", lengths=[2, 5, 7])
    assert [path.name for path in out.iterdir() if path.is_dir()] == ["shapefix_failed"]
    report = convert(speech, out, to="onnx", lengths=[2, 5, 7])
    assert report.artifacts[0].generation.outcome == "same" and report.encoder.inputs[0].name == "input_features"
    assert sorted(str(path.relative_to(out)) for path in out.glob("*/*")) == [
        "decoder/decoder_model_merged_fixed.onnx", "encoder/encoder_model_fixed.onnx", "text/text.json",
        "text/tokenizer.json",
    ]  # fmt: skip


def test_a_large_decoder_is_probed_with_its_encoders_states(speech, tmp_path, monkeypatch):
    offset = ENCODER.replace(
        "last_hidden_state = MatMul(by_frame, w)", "h = MatMul(by_frame, w) last_hidden_state = Add(h, c)"
    )
    write(speech, offset, w=(4, 16), c=np.float32(100)).replace(speech / "encoder_model.onnx")
    monkeypatch.setattr(real_states, "_LEAST_WEIGHT_BYTES", 0)
    probes, check = [], pipeline.Pipeline.check
    monkeypatch.setattr(pipeline.Pipeline, "check", lambda part: probes.extend(part.baseline().probes) or check(part))
    assert convert(speech, tmp_path / "out", to="onnx", lengths=[2, 5, 7]).verdict == "passed"
    states = [probe.feed["encoder_hidden_states"] for probe in probes if "x" in probe.feed and not probe.edge_inputs]
    assert len(states) >= 3 and all(90 < values.mean() < 110 for values in states)


@pytest.mark.heavy
@pytest.mark.node
def test_a_pair_gets_its_sizes_from_its_configs_and_one_module(speech, tmp_path):
    done = command("-i", speech, "-o", out := tmp_path / "out", "--to", "litertjs")
    assert done.returncode == 0, done.stdout + done.stderr
    assert {"encoder", "decoder", "model.mjs", "text.mjs"} <= {path.name for path in (out / "litertjs").iterdir()}
    features = normal(1, 4, 6)
    assert list(Generator(out).generate([3], 8, source={"input_features": features})) == greedy(speech, features, 8)
