"""A short integer that never contradicts the (segment, key) order. Both sorts distribute by it.

    digit   [ segment code - lowest code | leading bits of key - lowest key ]

Rows with equal digits may still be out of order; they are sorted again, on a narrower ruler.
"""

from typing import NamedTuple

import numpy as np

from fastclf.engine.jit import helper, int64

OCTAVES = 16  # floats this many halvings below the largest share a digit with zero


class Ruler(NamedTuple):
    """Spreads a range of keys and codes over `2**bits` digits."""

    low: int
    high: int
    floor: int
    origin: int
    shift: int
    low_code: int
    key_bits: int
    drop: int


@helper
def bit_length(value: int) -> int:
    """Of `value` taken as unsigned, since the distance between two keys can pass 2**63."""
    length = 0
    while length < 64 and value >> length:
        length += 1
    return length


@helper
def _squeeze(key: int, floor: int) -> int:
    """Close the gap around zero, where nearly all of a float's keys and few of its scores lie."""
    return key - min(max(key, -floor), floor)


@helper
def ruler(low: int, high: int, low_code: int, high_code: int, bits: int, octave: int) -> Ruler:
    floor = max(max(high, ~low) - OCTAVES * octave, 0) if octave else 0
    origin = _squeeze(low, floor)
    spare = bits - bit_length(high_code - low_code)
    key_bits = max(spare, 1)
    shift = max(bit_length(_squeeze(high, floor) - origin) - key_bits, 0)
    return Ruler(low, high, floor, origin, shift, low_code, key_bits, key_bits - spare)


@helper
def digit(on: Ruler, key: int, code: int) -> int:
    distance = _squeeze(min(max(key, on.low), on.high), on.floor) - on.origin
    leading = int64(np.uint64(distance) >> np.uint64(on.shift))
    return ((code - on.low_code) << on.key_bits | leading) >> on.drop
