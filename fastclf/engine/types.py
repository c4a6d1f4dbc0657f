"""Names for the arrays that the layers pass around."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
BoolArray = NDArray[np.bool_]
FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]


def frozen(array: Array) -> Array:
    """A read-only view. Users' data goes in as this, or Numba would compile for both kinds."""
    if array.flags.writeable:
        array = array.view()
        array.setflags(write=False)
    return array
