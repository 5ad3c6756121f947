"""Convolution kernels. `plan` and `engine` are where to start reading."""

from .depthwise import depthwise_dot
from .plan import conv_bytes, conv_dot, conv_tiles
from .winograd import conv_winograd

CANDIDATES = (depthwise_dot, conv_winograd, conv_tiles, conv_bytes, conv_dot)
