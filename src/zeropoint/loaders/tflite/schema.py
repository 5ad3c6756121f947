"""The part of the TFLite schema that the loader reads: field order, enumerations and options."""

from typing import Any


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


MODEL = _names(
    "version operator_codes subgraphs description buffers metadata_buffer metadata signatures"
)
SUBGRAPH = _names("tensors inputs outputs operators")
TENSOR = _names(
    "shape type buffer name quantization is_variable sparsity shape_signature has_rank "
    "variant_tensors external_buffer"
)
QUANTIZATION = _names("min max scale zero_point details_type details quantized_dimension")
BUFFER = _names("data offset size")
OPERATOR_CODE = _names("deprecated_builtin_code custom_code version builtin_code")
OPERATOR = _names(
    "opcode_index inputs outputs options_type options custom_options custom_options_format "
    "mutating_variable_inputs intermediates large_offset large_size options2_type options2"
)
SPARSITY = _names("order block_map levels")
SPARSE_LEVEL = _names("format dense_size segments_type segments indices_type indices")
SIGNATURE = _names("inputs outputs key deprecated_tag subgraph_index")
TENSOR_MAP = _names("name tensor_index")

TENSOR_TYPES = _names(
    "float32 float16 int32 uint8 int64 string bool int16 complex64 int8 float64 complex128 "
    "uint64 resource variant uint32 uint16 int4 bfloat16 int2 uint4 float8_e4m3fn float8_e5m2"
)

#: The built-in operators, by code.
OPERATORS = _names(
    """
    ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D DEPTH_TO_SPACE DEQUANTIZE
    EMBEDDING_LOOKUP FLOOR FULLY_CONNECTED HASHTABLE_LOOKUP L2_NORMALIZATION L2_POOL_2D
    LOCAL_RESPONSE_NORMALIZATION LOGISTIC LSH_PROJECTION LSTM MAX_POOL_2D MUL RELU RELU_N1_TO_1
    RELU6 RESHAPE RESIZE_BILINEAR RNN SOFTMAX SPACE_TO_DEPTH SVDF TANH CONCAT_EMBEDDINGS
    SKIP_GRAM CALL CUSTOM EMBEDDING_LOOKUP_SPARSE PAD UNIDIRECTIONAL_SEQUENCE_RNN GATHER
    BATCH_TO_SPACE_ND SPACE_TO_BATCH_ND TRANSPOSE MEAN SUB DIV SQUEEZE
    UNIDIRECTIONAL_SEQUENCE_LSTM STRIDED_SLICE BIDIRECTIONAL_SEQUENCE_RNN EXP TOPK_V2 SPLIT
    LOG_SOFTMAX DELEGATE BIDIRECTIONAL_SEQUENCE_LSTM CAST PRELU MAXIMUM ARG_MAX MINIMUM LESS NEG
    PADV2 GREATER GREATER_EQUAL LESS_EQUAL SELECT SLICE SIN TRANSPOSE_CONV SPARSE_TO_DENSE TILE
    EXPAND_DIMS EQUAL NOT_EQUAL LOG SUM SQRT RSQRT SHAPE POW ARG_MIN FAKE_QUANT REDUCE_PROD
    REDUCE_MAX PACK LOGICAL_OR ONE_HOT LOGICAL_AND LOGICAL_NOT UNPACK REDUCE_MIN FLOOR_DIV
    REDUCE_ANY SQUARE ZEROS_LIKE FILL FLOOR_MOD RANGE RESIZE_NEAREST_NEIGHBOR LEAKY_RELU
    SQUARED_DIFFERENCE MIRROR_PAD ABS SPLIT_V UNIQUE CEIL REVERSE_V2 ADD_N GATHER_ND COS WHERE
    RANK ELU REVERSE_SEQUENCE MATRIX_DIAG QUANTIZE MATRIX_SET_DIAG ROUND HARD_SWISH IF WHILE
    NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 SCATTER_ND SELECT_V2 DENSIFY SEGMENT_SUM
    BATCH_MATMUL PLACEHOLDER_FOR_GREATER_OP_CODES CUMSUM CALL_ONCE BROADCAST_TO RFFT2D CONV_3D
    IMAG REAL COMPLEX_ABS HASHTABLE HASHTABLE_FIND HASHTABLE_IMPORT HASHTABLE_SIZE REDUCE_ALL
    CONV_3D_TRANSPOSE VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE BROADCAST_ARGS
    RANDOM_STANDARD_NORMAL BUCKETIZE RANDOM_UNIFORM MULTINOMIAL GELU DYNAMIC_UPDATE_SLICE
    RELU_0_TO_1 UNSORTED_SEGMENT_PROD UNSORTED_SEGMENT_MAX UNSORTED_SEGMENT_SUM ATAN2
    UNSORTED_SEGMENT_MIN SIGN BITCAST BITWISE_XOR RIGHT_SHIFT STABLEHLO_LOGISTIC STABLEHLO_ADD
    STABLEHLO_DIVIDE STABLEHLO_MULTIPLY STABLEHLO_MAXIMUM STABLEHLO_RESHAPE STABLEHLO_CLAMP
    STABLEHLO_CONCATENATE STABLEHLO_BROADCAST_IN_DIM STABLEHLO_CONVOLUTION STABLEHLO_SLICE
    STABLEHLO_CUSTOM_CALL STABLEHLO_REDUCE STABLEHLO_ABS STABLEHLO_AND STABLEHLO_COSINE
    STABLEHLO_EXPONENTIAL STABLEHLO_FLOOR STABLEHLO_LOG STABLEHLO_MINIMUM STABLEHLO_NEGATE
    STABLEHLO_OR STABLEHLO_POWER STABLEHLO_REMAINDER STABLEHLO_RSQRT STABLEHLO_SELECT
    STABLEHLO_SUBTRACT STABLEHLO_TANH STABLEHLO_SCATTER STABLEHLO_COMPARE STABLEHLO_CONVERT
    STABLEHLO_DYNAMIC_SLICE STABLEHLO_DYNAMIC_UPDATE_SLICE STABLEHLO_PAD STABLEHLO_IOTA
    STABLEHLO_DOT_GENERAL STABLEHLO_REDUCE_WINDOW STABLEHLO_SORT STABLEHLO_WHILE STABLEHLO_GATHER
    STABLEHLO_TRANSPOSE DILATE STABLEHLO_RNG_BIT_GENERATOR REDUCE_WINDOW STABLEHLO_COMPOSITE
    """
)

_WINDOW = {"padding": "b", "stride_w": "i", "stride_h": "i"}
_DILATION = {"dilation_w": "i", "dilation_h": "i"}
_DEPTH_DILATION = {"dilation_d": "i"}
_ACTIVATION = {"activation": "b"}
_CORNERS = {"align_corners": "?", "half_pixel_centers": "?"}

#: The leading fields of each options table, by its tag in the union. A field has a type letter
#: of the `struct` module, or is a "list" of int32, "text", or a reference that is only "present".
OPTIONS: dict[int, dict[str, str]] = {
    1: _WINDOW | _ACTIVATION | _DILATION,
    2: _WINDOW | {"depth_multiplier": "i"} | _ACTIVATION | _DILATION,
    5: _WINDOW | {"filter_w": "i", "filter_h": "i"} | _ACTIVATION,
    8: _ACTIVATION
    | {"weights_format": "b", "keep_num_dims": "?", "asymmetric_inputs": "?"}
    | {"bias_type": "b", "quant_spec": "present"},
    9: {"beta": "f"},
    10: {"axis": "i"} | _ACTIVATION,
    11: _ACTIVATION,
    12: _ACTIVATION,
    13: {"radius": "i", "bias": "f", "alpha": "f", "beta": "f"},
    15: {"deprecated_height": "i", "deprecated_width": "i"} | _CORNERS,
    17: {"new_shape": "list"},
    19: {"block_size": "i"},
    21: _ACTIVATION,
    23: {"axis": "i", "batch_dims": "i"},
    27: {"keep_dims": "?"},
    28: _ACTIVATION,
    29: _ACTIVATION,
    30: {"squeeze_dims": "list"},
    32: {f"{name}_mask": "i" for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    | {"offset": "?"},
    35: {"num_splits": "i"},
    49: _WINDOW | _ACTIVATION,
    59: {"values_count": "i", "axis": "i"},
    61: {"axis": "i"},
    64: {"num": "i", "axis": "i"},
    71: _ACTIVATION
    | {"cell_clip": "f", "projection_clip": "f", "time_major": "?"}
    | {"asymmetric_inputs": "?", "diagonal": "?"},
    74: _CORNERS,
    75: {"alpha": "f"},
    77: {"mode": "b"},
    79: {"num_splits": "i"},
    92: {"then": "i", "else": "i"},
    93: {"condition": "i", "body": "i"},
    94: {"block_size": "i"},
    101: {"adj_x": "?", "adj_y": "?"},
    102: {"exclusive": "?", "reverse": "?"},
    103: {"subgraph": "i"},
    106: {"padding": "b", "stride_d": "i"} | _WINDOW | _ACTIVATION | _DEPTH_DILATION | _DILATION,
    111: {"container": "text", "shared_name": "text"},
    116: {"approximate": "?"},
}
#: Likewise for the second union, which the schema opened when the first was full.
OPTIONS2: dict[int, dict[str, str]] = {21: {"name": "text", "subgraph": "i"}}


class Options(dict[str, Any]):
    """An operator's options. Those that the file leaves out have the schema's default."""

    def __missing__(self, name: str) -> int:
        return 1 if name.startswith("dilation") else 0
