"""What each back end can do, and the one refusal of what it cannot."""

from collections.abc import Mapping
from enum import Enum
from typing import NamedTuple

from fastclf.errors import InputError


class Ability(Enum):
    """Each value says what to do instead."""

    RESAMPLE = "Ask for a metric with a closed form, or evaluate a sample that fits."
    SEARCH = "Raise memory_limit, or search a sample that fits."
    WIDE_SCORES = "Cast the scores to Float64, or to a Decimal with fewer places."
    WHOLE_COLUMNS = "Add that key to the data as a column first."
    PICKLE = "Save its results, or its counts(), instead."


Needs = Mapping[Ability, str]
"""What a caller is going to ask, and for what use, so that a refusal comes before the work."""

NO_NEEDS: Needs = {}


class Abilities(NamedTuple):
    place: str
    can: frozenset[Ability]

    def why_not(self, ability: Ability, use: str) -> str | None:
        return None if ability in self.can else str(self.refusal(ability, use))

    def refusal(self, ability: Ability, use: str) -> InputError:
        return InputError(
            f"This evaluation runs in parts {self.place}, but {use} needs all rows in memory. "
            + ability.value
        )

    def require(self, needs: Needs) -> None:
        for ability, use in needs.items():
            if ability not in self.can:
                raise self.refusal(ability, use)
