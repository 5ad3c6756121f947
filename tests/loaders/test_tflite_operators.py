"""Every TFLite operator, with random attributes, against LiteRT and TFLite Micro."""

import functools
import zlib

import numpy as np
import pytest

import zeropoint as zp
from tests.corpus import SWEEP
from tests.tflite_cases import CASES, make
from tests.tflite_writer import run_litert, run_litert_default, run_micro
from zeropoint.loaders.tflite import CONVERTERS
from zeropoint.quant import code_range
from zeropoint.target import host_targets

pytestmark = pytest.mark.filterwarnings("ignore:.*preserve_all_tensors")

ROUNDS = 100 if SWEEP else 4
LSTM, DETECTION = "UNIDIRECTIONAL_SEQUENCE_LSTM", "TFLite_Detection_PostProcess"

#: The types, as NumPy's letters, on which LiteRT and TFLite Micro run each case.
_TYPES = {
    ("bBhf", "bhf"): "",
    ("bBhf", "bf"): "DIV, MIRROR_PAD, SPACE_TO_BATCH_ND, BATCH_TO_SPACE_ND, GATHER, GATHER_ND, "
    "EMBEDDING_LOOKUP, FILL, REDUCE_MAX, REDUCE_MIN, RESIZE_BILINEAR, EQUAL, NOT_EQUAL, LESS, "
    "LESS_EQUAL, GREATER, GREATER_EQUAL",
    ("bBhf", ""): "GELU, SELECT, TILE, STRIDED_SLICE with new axes, RANK, TOPK_V2",
    ("bBf", "bf"): "HARD_SWISH, DEPTH_TO_SPACE, SPACE_TO_DEPTH, ARG_MAX, ARG_MIN, LOG_SOFTMAX, "
    "L2_NORMALIZATION, SOFTMAX of long rows",
    ("bBf", ""): "RELU_N1_TO_1, RELU_0_TO_1, ONE_HOT",
    ("bBh", "bh"): "QUANTIZE, QUANTIZE from float, QUANTIZE to another type, DEQUANTIZE",
    ("b", "b"): "CONV_2D with 4-bit weights, DEPTHWISE_CONV_2D with 4-bit weights",
    ("b", ""): "FULLY_CONNECTED with 4-bit weights",
    ("bB", "b"): "SOFTMAX to int16",
    ("bhf", "bhf"): "ABS, BATCH_MATMUL",
    ("bhf", "bf"): "RSQRT",
    ("bhf", "f"): "NEG, EXP, LOG, SQRT",
    ("bhf", ""): "REDUCE_PROD",
    ("bf", "bhf"): "SQUARED_DIFFERENCE",
    ("bf", "bf"): f"ELU, {LSTM}",
    ("bf", ""): f"{LSTM} coupled, {LSTM} peepholes, {LSTM} projection",
    ("Bf", ""): DETECTION,
    ("Bf", "f"): f"{DETECTION} regular",
    ("f", "f"): "SQUARE, FLOOR, CEIL, ROUND, SIN, COS, L2_POOL_2D",
    ("f", ""): "SIGN, POW, EMBEDDING_LOOKUP of codes, CONV_3D, LOCAL_RESPONSE_NORMALIZATION, "
    "RFFT2D, REAL, IMAG, COMPLEX_ABS, Convolution2DTransposeBias",
    ("fi", "f"): "ADD_N, FLOOR_DIV, ZEROS_LIKE, CUMSUM",
    ("fi", ""): "RANGE",
    ("i", "i"): "ADD of integers, SUB of integers, MUL of integers, DIV of integers, "
    "BROADCAST_ARGS",
    ("i", ""): "FLOOR_MOD, MEAN of integers, SUM of integers, REDUCE_MAX of integers, "
    "REDUCE_PROD of integers",
    ("Bfi?", ""): "CAST",
    ("?", "?"): "LOGICAL_NOT, LOGICAL_AND, LOGICAL_OR, REDUCE_ALL",
    ("?", ""): "REDUCE_ANY",
}
TYPES = dict.fromkeys(CASES, ("bBhf", "bhf")) | {
    name: types for types, names in _TYPES.items() for name in names.split(", ") if name
}
#: LiteRT's reference kernels lack these, or differ from all its others.
NO_REFERENCE = ("Convolution2DTransposeBias", "LOCAL_RESPONSE_NORMALIZATION")
#: What arithmetic="litert" refuses, though LiteRT runs it.
NO_RULE = {
    ("GELU", "h"),
    ("DIV", "h"),
    ("LOCAL_RESPONSE_NORMALIZATION", "f"),
    (f"{LSTM} peepholes", "b"),
    (f"{LSTM} projection", "b"),
}


def each(peer):
    pairs = [(name, letter) for name, types in TYPES.items() for letter in types[peer]]
    return pytest.mark.parametrize(("name", "letter"), pairs)


@functools.lru_cache(2)
def cases(name, letter):
    rng = np.random.default_rng(zlib.crc32(f"{name}{letter}".encode()))
    return [(case := make(name, letter, rng), case.finish()) for _ in range(ROUNDS)]


def run(case, data, arithmetic, device="reference", **options):
    return zp.load(data, device=device, arithmetic=arithmetic, **options).run(*case.arrays)


def check_equal(ours, theirs):
    for output, wanted in zip(ours, theirs, strict=True):
        if wanted.dtype.kind == "f":
            margin = 3e-5 * np.abs(wanted).max(initial=1)
            np.testing.assert_allclose(output, wanted, 0, margin, strict=True)
        else:
            np.testing.assert_array_equal(output, wanted, strict=True)


def without_unused_slots(name, outputs):
    """The peers leave in them whatever was in memory."""
    if name.startswith(DETECTION):
        *lists, (count,) = outputs
        for entries in lists:
            each_box = entries.shape[1] // 25 or entries.shape[1] // 3
            entries[:, int(count) * each_box :] = 0
    return outputs


def check_close(case, data, theirs):
    """Within one step of LiteRT, or else near the real-number result."""
    model = zp.load(data, device="reference")
    for i, (output, wanted) in enumerate(zip(model.run(*case.arrays), theirs, strict=True)):
        assert (output.shape, output.dtype) == (wanted.shape, wanted.dtype)
        if (quant := model.outputs[i].quant) is None:
            # LiteRT rounds the operands of a comparison to 256ths.
            real = wanted.dtype == bool and model.inputs[0].quant is not None
            check_equal([output], run_litert(*case.in_floats()) if real else [wanted])
        elif np.abs(output.astype(int) - wanted).max(initial=0) > 1:
            real = run_litert(*case.in_floats())[i].astype(np.float64) / quant.scale
            real = np.clip(real + quant.zero_point, *code_range(output.dtype))
            assert np.abs(output - real).max() <= (1 if output.itemsize == 2 else 0.51)


@each(0)
def test_against_litert(name, letter):
    for case, data in cases(name, letter):
        peer = run_litert_default if name in NO_REFERENCE else run_litert
        theirs = without_unused_slots(name, peer(data, case.arrays))
        if name.startswith(LSTM) and letter == "b":
            # One layer that rounds at every gate, and feeds each step's result to the next.
            gaps = np.abs(run(case, data, "default")[0].astype(int) - theirs[0])
            assert gaps.max() <= 3 and gaps.mean() < 0.5
        elif not name.endswith("to any size"):  # LiteRT's float32 positions miss some pixels.
            check_close(case, data, theirs)
        if (name, letter) in NO_RULE:
            with pytest.raises(zp.Error, match="arithmetic='litert' has no rule"):
                run(case, data, "litert")
        else:
            check_equal(run(case, data, "litert"), theirs)


@each(1)
def test_against_tflite_micro(name, letter):
    for case, data in cases(name, letter):
        theirs = run_micro(data, case.arrays, outputs=len(case.outputs))
        check_equal(run(case, data, "tflite-micro"), without_unused_slots(name, theirs))


@each(0)
def test_kernels_give_the_bytes_of_the_reference(name, letter):
    """The exact modes, and the types and operators that only a .tflite file leads to."""
    modes = ["default" if (name, letter) in NO_RULE else "litert"]
    if letter in TYPES[name][1] and name in ("FULLY_CONNECTED", LSTM):
        modes.append("tflite-micro")
    targets = list(host_targets())
    if not SWEEP:
        targets = [targets[zlib.crc32(f"{name}{letter}".encode()) % len(targets)]]
    for case, data in cases(name, letter)[: 3 if SWEEP else 1]:
        for mode in {*modes, *["default"] * SWEEP}:
            expected = run(case, data, mode)
            for target in targets:
                check_equal(run(case, data, mode, "cpu", target=target), expected)


def test_every_operator_has_a_case():
    """Variables, control flow and sparse weights have whole models of their own."""
    elsewhere = "VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE IF WHILE STABLEHLO_COMPOSITE"
    assert {name.split()[0] for name in TYPES} == CONVERTERS.keys() - {
        *elsewhere.split(),
        "DENSIFY",
    }
