"""What each back end can do, and the one refusal of what it cannot."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from fastclf.errors import InputError


class Ability(Enum):
    """Each value says what to do instead."""

    RESAMPLE = "Ask for a metric with a closed form, or evaluate a sample that fits."
    PAIR = "Raise memory_limit, or compare on a sample that fits."
    SEARCH = "Raise memory_limit, or search a sample that fits."
    WIDE_SCORES = "Cast the scores to Float64, or to a Decimal with fewer places."


Needs = Mapping[Ability, str]
"""What a caller is going to ask, and for what use, so that a refusal comes before the work."""

NO_NEEDS: Needs = {}


class Abilities(NamedTuple):
    place: str
    can: frozenset[Ability]

    def why_not(self, ability: Ability, use: str) -> str | None:
        if ability in self.can:
            return None
        return (
            f"This evaluation runs in parts {self.place}, but {use} needs all rows in memory. "
            + ability.value
        )

    def require(self, needs: Needs) -> None:
        for ability, use in needs.items():
            if reason := self.why_not(ability, use):
                raise InputError(reason)
