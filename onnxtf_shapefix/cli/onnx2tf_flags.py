"""Every flag of onnx2tf 2.6.9 and 1.29, and what becomes of it here. None is ignored silently."""

from __future__ import annotations

from enum import StrEnum, auto
from typing import NamedTuple


class Fate(StrEnum):
    HONOURED = auto()
    ACCEPTED = auto()  # it asks for what is done anyway
    PASSED = auto()  # handed to onnx2tf under --converter onnx2tf, and refused without
    REFUSED = auto()


class Flag(NamedTuple):
    short: str
    long: str
    values: int | str  # 0, 1, "+" or "*"
    fate: Fate
    note: str


def _flags(fate: Fate, table: list[tuple[str, str]]) -> list[Flag]:
    """Each row lists flags as `-short --long` and a mark: nothing for no value, `=` for one, `+` or `*` for several."""
    flags = []
    for listing, note in table:
        words = listing.split()
        for short, long in zip(words[::2], words[1::2], strict=True):
            values: int | str = {"=": 1, "+": "+", "*": "*"}.get(long[-1], 0)  # type: ignore[assignment]
            flags.append(Flag(short, long.rstrip("=+*"), values, fate, note))
    return flags


_HONOURED = [
    ("-i --input_onnx_file_path=", "the model, or a folder of models"),
    ("-o --output_folder_path=", "the output folder"),
    ("-V --version", "prints the version"),
    ("-b --batch_size=", "fixes the dynamic first axis of each input"),
    ("-ois --overwrite_input_shape+", "sets the sizes of axes, dynamic or static: NAME:1,3,224,224"),
    ("-sh --shape_hints+", "adds a probe of these shapes"),
    ("-vh --value_hints+", "fills an input of every probe with one value: NAME:1 or *:1"),
    (
        "-k --keep_ncw_or_nchw_or_ncdhw_input_names+ -kt --keep_nwc_or_nhwc_or_ndhwc_input_names+ "
        "-kat --keep_shape_absolutely_input_names+",
        "these inputs keep their ONNX axis order under --channels-last; without it all do, and the run says so",
    ),
    ("-inimc --input_names_to_interrupt_model_conversion+", "starts the model at these tensors"),
    ("-onimc --output_names_to_interrupt_model_conversion+", "ends the model at these tensors"),
    (
        "-rtpo --replace_to_pseudo_operators*",
        "spells these operators out: PRelu and GatherND always are, and Pow needs a whole constant exponent",
    ),
    ("-prf --param_replacement_file=", "the nodes that it names go through onnx2tf's handlers, with its parameters"),
    ("-snms --switch_nms_version=", "passed to onnx2tf's NonMaxSuppression"),
    ("-otfv1pb --output_tfv1_pb", "also writes `<stem>_float32.pb`"),
    ("-odrqt --output_dynamic_range_quantized_tflite", "also writes `<stem>_dynamic_range_quant.tflite`"),
    (
        "-oiqt --output_integer_quantized_tflite",
        "also writes the five quantised files that onnx2tf does",
    ),
    (
        "-cind --custom_input_op_name_np_data_path+",
        "calibration data, also used as probes: INPUT FILE.npy [MEAN STD]",
    ),
    (
        "-ofgd --optimization_for_gpu_delegate",
        "also writes `static/model.tflite`, in forms that the GPU delegate takes",
    ),
    (
        "-cgdc --check_gpu_delegate_compatibility",
        "also writes `static/model.tflite`, and lists its operators that the GPU delegate would not take",
    ),
    ("-osd --output_signaturedefs", "signatures are always written"),
    ("-fdosm --flatbuffer_direct_output_saved_model", "adds saved_model to --to"),
    ("-cotof --check_onnx_tf_outputs_elementwise_close_full", "also compares every intermediate tensor"),
    ("-cotor --check_onnx_tf_outputs_elementwise_close_rtol= -ert --eval_rtol=", "the same as --rtol"),
    ("-cotoa --check_onnx_tf_outputs_elementwise_close_atol= -eat --eval_atol=", "the same as --atol"),
    (
        "-tb --tflite_backend=",
        "under --converter onnx2tf, the backend that writes the .tflite file (default: tf_converter); "
        "the default converter needs neither",
    ),
    ("-n --non_verbose", "prints errors only"),
    ("-v --verbosity=", "debug shows TensorFlow's log, info is the default, warn hides progress, error is -n"),
]
_ACCEPTED = [
    ("-coion --copy_onnx_input_output_names_to_tflite", "artifacts always have the ONNX names"),
    (
        "-coto --check_onnx_tf_outputs_elementwise_close -ewo --eval_with_onnx -efot --eval_fail_on_threshold "
        "-ett --eval_target_tflite=",
        "every artifact is compared with onnxruntime, and a mismatch fails the run",
    ),
    (
        "-nuo --not_use_onnxsim -nlt --no_large_tensor",
        "onnxsim is never run, and no constant is folded into a larger one",
    ),
    ("-nuonag --not_use_opname_auto_generate", "nodes keep their names"),
    ("-dgc --disable_group_convolution", "grouped convolutions are always split"),
    ("-dsm --disable_strict_mode", "layouts are never searched for; validation is separate (--no-validate)"),
    (
        "-onwdt --output_nms_with_dynamic_tensor",
        "NonMaxSuppression always gives ONNX's dynamic result, never tf_converter's padded one",
    ),
]
_PASSED = [
    (
        "-oh5 --output_h5 -okv3 --output_keras_v3",
        "writes Keras 2 files, which are run like any artifact; Keras 3 loads any SavedModel with "
        '`keras.layers.TFSMLayer(DIR, call_endpoint="serving_default")`',
    ),
    ("-ow --output_weights", "writes `<stem>_float32_weights.h5`; it holds no model, so it is not run"),
    ("-ebu --enable_batchmatmul_unfold", "unfolds products whose batch is static; others stay as they are"),
    ("-eru --enable_rnn_unroll", "has nothing to unroll; recurrent layers reach onnx2tf as loops"),
    (
        "-dsft --disable_suppression_flextranspose -dsfs --disable_suppression_flexstridedslice "
        "-nodaftc --number_of_dimensions_after_flextranspose_compression= "
        "-nodafsc --number_of_dimensions_after_flexstridedslice_compression=",
        "governs transposes and slices of a high rank; a file that then needs Flex cannot be run, and fails",
    ),
]
_REFUSED = [
    ("-it --input_tflite_file_path=", "the input must be ONNX; use onnx2tf itself for a .tflite file"),
    (
        "-fdopt --flatbuffer_direct_output_pytorch -fdots --flatbuffer_direct_output_torchscript "
        "-fdodo --flatbuffer_direct_output_dynamo_onnx -fdoep --flatbuffer_direct_output_exported_program "
        "-npgts --native_pytorch_generation_timeout_sec=",
        "PyTorch output cannot be validated here; run `fix`, then onnx2tf itself",
    ),
    (
        "-fdaco --flatbuffer_direct_allow_custom_ops -fdcoa --flatbuffer_direct_custom_op_allowlist=",
        "a custom operator cannot be run, so not validated; use --to saved_model",
    ),
    (
        "-easm --enable_auto_split_model -asms --auto_split_max_size= -asmmb --auto_split_max_size_mb= "
        "-asmsm --auto_split_max_size_mb= "
        "-esm --eval_split_models= -esfot --eval_split_fail_on_threshold -tsmb --tflite_split_max_bytes= "
        "-tstb --tflite_split_target_bytes=",
        "models past 2 GB are written whole; cut one with -inimc and -onimc",
    ),
    (
        "-ens --eval_num_samples= -ecm --eval_compare_mode= "
        "-coton --check_onnx_tf_outputs_sample_data_normalization= -tdnp --test_data_nhwc_path=",
        "probes come from the analysis; give your own with --lengths, --dim or --feed",
    ),
    (
        "-doem --disable_onnxruntime_output_memmap -oemd --onnxruntime_output_memmap_dir=",
        "large results are mapped from inside the output folder; choose the disk with -o",
    ),
    (
        "-roc --report_op_coverage",
        "no report file is written; `inspect` lists the operators that each format cannot take",
    ),
    (
        "-qt --quant_type= -iqd --input_quant_dtype= -oqd --output_quant_dtype=",
        "only per-channel quantisation with int8 inputs and outputs is written; `<stem>_integer_quant.tflite` takes "
        "float32",
    ),
    (
        "-qnm --quant_norm_mean= -qns --quant_norm_std=",
        "no sample images are downloaded; give data, mean and deviation with -cind",
    ),
    (
        "-onwa --output_nms_with_argmax -rari64 --replace_argmax_to_reducemax_and_indices_is_int64 "
        "-rarf32 --replace_argmax_to_reducemax_and_indices_is_float32 "
        "-rafi64 --replace_argmax_to_fused_argmax_and_indices_is_int64 "
        "-raff32 --replace_argmax_to_fused_argmax_and_indices_is_float32 -fasr --fused_argmax_scale_ratio= "
        "-me --mvn_epsilon=",
        "it changes the model's results, which must equal the original's; edit the ONNX model instead",
    ),
    (
        "-eatfp16 --enable_accumulation_type_float16",
        "only the default CPU delegate is validated; --to litertjs --browser webgpu checks a GPU's, in float32",
    ),
    (
        "-agj --auto_generate_json -agje --auto_generate_json_on_error",
        "there are no layout guesses to correct; a failure names the node that is wrong",
    ),
    ("-dms --disable_model_save", "an artifact is validated from disk; give -o a scratch folder, or use `inspect`"),
]
FLAGS = [
    *_flags(Fate.HONOURED, _HONOURED),
    *_flags(Fate.ACCEPTED, _ACCEPTED),
    *_flags(Fate.PASSED, _PASSED),
    *_flags(Fate.REFUSED, _REFUSED),
]
# A refused flag is fine when it only spells out what is done anyway.
HARMLESS_VALUES = {"-qt": "per-channel", "-iqd": "int8", "-oqd": "int8", "-ecm": "auto"}
PSEUDO_OPERATORS = (
    "abs acos asin atan erf gathernd gelu hardswish inverse leakyrelu matmulinteger neg pow power prelu".split()
)
CHOICES = {
    "-tb": ["tf_converter", "flatbuffer_direct"],
    "-snms": ["v4", "v5"],
    "-v": ["debug", "info", "warn", "error"],
    "-rtpo": PSEUDO_OPERATORS,
}
