"""What a job in parts asks of a back end: to run tasks, and to keep what they give."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from fastclf.backends.abilities import Abilities, Ability
from fastclf.inputs.request import Request
from fastclf.inputs.sources import Source

T = TypeVar("T")

Handle = Any
"""Stands for a value that the site holds or can work out. Only tasks see the value."""

Record = Mapping[Any, Any]
"""A value that is kept. Its fields stay together, but a site may load each only as it is used."""

FAN_IN = 8  # values that are combined at once


class Site(ABC):
    """Tasks must be pure, since a site may run one again. `what` names a step to the user."""

    abilities: Abilities

    @abstractmethod
    def batches(self, source: Source, request: Request, rows: int) -> Iterable[Handle]:
        """Tables of about `rows` rows, cut in the same places whatever columns are asked."""

    @abstractmethod
    def share(self, value: Any) -> Handle:
        """For a value of this process that is large, or that many tasks need."""

    @abstractmethod
    def task(self, function: Callable[..., Any], *inputs: Handle) -> Handle:
        """`function` of the inputs' values, worked out each time that it is needed."""

    @abstractmethod
    def keep(self, what: str, tasks: Iterable[Handle]) -> list[Handle]:
        """Run tasks that give records, and hold those for as long as their handles live."""

    @abstractmethod
    def compute(self, what: str, tasks: Sequence[Handle]) -> list[Any]:
        """Bring the values to this process."""

    @abstractmethod
    def fold(self, what: str, combine: Callable[..., T], tasks: Sequence[Handle]) -> T:
        """Combine neighbouring values, a few at a time, until one is left."""

    @abstractmethod
    def exchange(self, senders: Sequence[Handle], receivers: int) -> list[Handle]:
        """A sender is a function of a receiver's number, that gives something for it or None.

        Each receiver gets a dictionary of what it was given, by the senders' rising numbers.
        """

    def __reduce__(self) -> Any:
        raise self.abilities.refusal(Ability.PICKLE, "pickling it")
