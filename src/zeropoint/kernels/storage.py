"""A step's input and result, in the types in which pooling, reductions and resizing move them."""

from dataclasses import replace
from typing import Any

from zeropoint.arith.folds import stored_type
from zeropoint.lang import Pointer

from .epilogue import Epilogue
from .site import Site


def elements(site: Site[Any]) -> Pointer:
    """The node's input, in the type in which kernels move it."""
    (x,) = site.inputs
    return site.read(x).view(stored_type(x.dtype))


def results(site: Site[Any]) -> Epilogue:
    """The site's epilogue, which stores booleans and complex numbers as kernels move them."""
    epilogue = Epilogue.of(site)
    if epilogue.stages:
        return epilogue
    return replace(epilogue, y=epilogue.y.view(stored_type(epilogue.y.dtype)))
