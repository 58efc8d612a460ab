"""NumPy has no bfloat16, so such values are held as uint16 throughout the engine."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def widen(array: NDArray[Any]) -> NDArray[np.float32]:
    """A copy in float32."""
    if array.dtype == np.uint16:
        return (array.astype(np.uint32, order="C") << 16).view(np.float32)
    return array.astype(np.float32, order="C")
