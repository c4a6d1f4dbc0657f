"""Whether an evaluation is the one that a rules file's `[data]` table describes."""

from collections.abc import Mapping
from typing import Any

from fastclf.errors import InputError
from fastclf.gate.rules import listed
from fastclf.inputs.key_text import spelling
from fastclf.results.state import State

# How to read a file, or what to show.
_NOT_SETTINGS = ("encoding", "sheet", "grades", "grades_for", "overall")


def check_described(state: State, data: Mapping[str, Any]) -> None:
    for key, wanted in data.items():
        if key == "missing":
            if wanted != "drop" and (dropped := state.findings.dropped):
                raise InputError(
                    f"The rules are for missing = {wanted!r}, but the evaluation dropped "
                    f"{dropped:,} rows."
                )
        elif key not in _NOT_SETTINGS:
            actual = _setting(state, key)
            if not _agree(state, key, wanted, actual):
                raise InputError(
                    f"The rules are for {key} = {wanted!r}, but the evaluation has {actual!r}."
                )


def _setting(state: State, key: str) -> Any:
    request = state.request
    if key == "by":
        return [*map(spelling, request.by_keys)]
    if key == "slices":
        return [[*map(spelling, keys)] for keys in request.slices]
    return getattr(request, "scores" if key == "score" else key)


def _agree(state: State, key: str, wanted: Any, actual: Any) -> bool:
    if key == "higher_is_positive":
        scores = state.request.scores
        each = wanted if isinstance(wanted, dict) else dict.fromkeys(scores, wanted)
        lowered = {score for score, higher in each.items() if not higher}
        directions = zip(scores, state.request.directions, strict=False)
        return lowered == {score for score, higher in directions if not higher}
    return _spelt(wanted) == _spelt(actual)


def _spelt(value: Any) -> set[str]:
    return {",".join(map(str, listed(item))).replace(", ", ",") for item in listed(value)}
