"""Whether Polars would split a delimited file rightly, by counting separators and quotes.

Where it reads only some columns, Polars checks neither how wide a row is nor where a quote stands.
"""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import IO, NamedTuple

import numpy as np

from fastclf.engine import threads
from fastclf.engine.types import Array
from fastclf.inputs.files.contents import LONGEST_LINE, Contents
from fastclf.inputs.files.head import Head

_CHUNK, _CHUNKS_AT_ONCE = 1 << 19, 16
_FEED, _RETURN, _SPACE, _QUOTE = b'\n\r "'


class Census(NamedTuple):
    rows: int
    gaps: bool  # whether any row may be blank


def take(contents: Contents, head: Head) -> Census | None:
    """None if any row is doubtful."""
    if any(line.endswith("\r") for line in head.lines):
        return None
    rows, gaps = 0, False
    with contents.bytes() as stream:
        for _ in head.lines:
            stream.readline()
        chunks = _chunks(stream)
        while some := list(itertools.islice(chunks, _CHUNKS_AT_ONCE)):
            for found in threads.run(partial(_count, head), some, len(some) * _CHUNK):
                if found is None:
                    return None
                rows, gaps = rows + found.rows, gaps or found.gaps
    return Census(rows, gaps)


def _chunks(stream: IO[bytes]) -> Iterator[bytes]:
    """Each ends at a line break outside quotes, unless none comes in reasonable time."""
    while chunk := stream.read(_CHUNK):
        pieces = [chunk, stream.readline(LONGEST_LINE)]
        quotes, size = sum(map(_quotes, pieces)), len(pieces[1])
        while quotes % 2 and size < LONGEST_LINE and (line := stream.readline(LONGEST_LINE)):
            pieces.append(line)
            quotes, size = quotes + line.count(b'"'), size + len(line)
        ended = (pieces[-1] or chunk).endswith(b"\n")
        yield b"".join(pieces if ended else [*pieces, b"\n"])


def _quotes(text: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(text, np.uint8) == _QUOTE)) if b'"' in text else 0


def _count(head: Head, chunk: bytes) -> Census | None:
    if len(chunk) > LONGEST_LINE:
        return None
    data, separator = np.frombuffer(chunk, np.uint8), ord(head.separator)
    is_separator, ends = data == separator, np.flatnonzero(data == _FEED)
    if b'"' in chunk:
        if (outside := _outside_quotes(data, is_separator, ends, head)) is None:
            return None
        is_separator, ends = outside
    starts = np.concatenate([[0], ends[:-1] + 1])
    narrow = np.min_scalar_type(head.width)  # many times faster, but it may overflow
    separators = np.add.reduceat(is_separator.view(np.uint8), starts, dtype=narrow)
    if separators.sum() != np.count_nonzero(is_separator) or separators.max() >= head.width:
        return None
    if not head.pads and separators.min() < head.width - 1:
        return None
    for spare in range(head.width - len(head.names)):  # fields with no name must be empty
        last = ends[separators >= len(head.names) + spare] - 1
        if not is_separator[last - (data[last] == _RETURN) - spare].all():
            return None
    first = data[starts]
    empty_quotes = data[starts[first == _QUOTE] + 1] == _QUOTE
    return Census(
        len(ends), bool(((first <= _SPACE) | (first == separator)).any() or empty_quotes.any())
    )


def _outside_quotes(
    data: Array, is_separator: Array, ends: Array, head: Head
) -> tuple[Array, Array] | None:
    """The separators and line ends that count, or None if a quote may be a stray one."""
    quotes = np.flatnonzero(data == _QUOTE)
    before, after = data[quotes[::2] - 1], data[quotes[1::2] + 1]
    is_edge = np.zeros(256, bool)
    is_edge[[ord(head.separator), _FEED, _RETURN, _QUOTE]] = True
    if len(quotes) % 2 or not (is_edge[before].all() and is_edge[after].all()):
        return None
    lengths = np.diff(quotes, prepend=0, append=len(data))
    quoted = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
    if len(breaks := ends[quoted[ends]]):
        closing, lines = np.unique(np.searchsorted(quotes, breaks), return_counts=True)
        places = np.flatnonzero(is_separator & quoted)
        held = np.searchsorted(places, quotes[closing]) - np.searchsorted(
            places, quotes[closing - 1]
        )
        if (held >= (head.width - 1) * np.maximum(lines / 2, 1)).any():
            return None  # a cell with separators enough to be rows that two stray quotes enclose
    return is_separator & ~quoted, ends[~quoted[ends]]
