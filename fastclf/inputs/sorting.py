"""Sort one batch of validated rows, for every model and level."""

import polars as pl

from fastclf.engine.ranking import Ranking, rank
from fastclf.engine.rows import Codes
from fastclf.inputs import segments
from fastclf.inputs.intake import Batch
from fastclf.inputs.request import Request


def sort_batch(batch: Batch, request: Request) -> tuple[pl.DataFrame, list[list[Ranking]]]:
    """The segments' keys, and the rankings by level and model."""
    levels = [[rank(sample) for sample in batch.samples]]
    if request.overall and request.by:
        levels.append([rank(sample._replace(codes=Codes())) for sample in batch.samples])
    return segments.describe(
        batch.keys, batch.samples[0].codes, levels[0][0], request.typed
    ), levels
