"""Sort one batch in this process. The other back ends do this to each of their batches."""

from fastclf.backends.abilities import Abilities, Ability
from fastclf.backends.levels import Level
from fastclf.engine.ranking import rank
from fastclf.inputs import segments
from fastclf.inputs.intake import Batch
from fastclf.inputs.request import Request

ABILITIES = Abilities("in memory", frozenset(Ability))


def sort_batch(batch: Batch, request: Request) -> list[Level]:
    """A level for each of the request's groupings."""
    levels = []
    for grouping in request.groupings:
        keys = batch.keys[list(grouping)] if grouping else batch.keys.drop(batch.keys.columns)
        codes = segments.encode(keys, request.untyped)
        rankings = [rank(sample._replace(codes=codes)) for sample in batch.samples]
        levels.append(Level(segments.describe(keys, codes, rankings[0], request.untyped), rankings))
    return levels
