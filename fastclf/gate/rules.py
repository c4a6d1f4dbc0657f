"""Rules, read strictly: a misspelt key must never turn a rule off."""

import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from fastclf.errors import InputError, check_choice, unknown
from fastclf.measures import resolve

Source = str | PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

DATA_KEYS = {
    "label": str,
    "score": str | list,
    "by": str | list,
    "weight": str,
    "pos_label": str | int | float,
    "classes": list,
    "higher_is_positive": bool,
    "missing": str,
    "encoding": str,
    "sheet": str,
}
"""What the `[data]` table may say of the file, for the command line."""


@dataclass(frozen=True)
class Rule:
    metric: str
    name: str = ""
    min: float | None = None
    max: float | None = None
    baseline: str | None = None
    margin: float = 0.0
    level: float = 0.95
    cluster: str | None = None
    model: str | int | None = None
    scope: str = ""
    where: dict[str, Any] = field(default_factory=dict)
    min_rows: int = 0
    min_positives: int = 0

    @property
    def per_segment(self) -> bool:
        implied = bool(self.where or self.min_rows or self.min_positives)
        return self.scope == "segments" if self.scope else implied

    @property
    def demand(self) -> str:
        if self.baseline is not None:
            return f"no worse than {self.baseline} by more than {self.margin:g}"
        bounds = [
            f"{sign} {x:g}" for sign, x in ((">=", self.min), ("<=", self.max)) if x is not None
        ]
        return " and ".join(bounds)

    @property
    def title(self) -> str:
        return self.name or f"{self.metric} {self.demand}"


_NUMBER = int | float
_TYPES: dict[str, Any] = dict.fromkeys(("min", "max", "margin", "level"), _NUMBER)
_TYPES |= {"where": dict, "min_rows": int, "min_positives": int, "model": str | int}


def read(source: Source) -> tuple[list[Rule], dict[str, Any]]:
    """The rules, and the `[data]` table, of a TOML file or of the same thing as Python objects."""
    document: Any = source
    if isinstance(source, str | PathLike):
        try:
            document = tomllib.loads(Path(source).read_text("utf-8-sig"))
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read the rules in {str(source)!r}: {error}") from error
    if not isinstance(document, Mapping):
        document = {"rule": list(document)}
    _check_table(document, {"rule": list, "data": dict}, "the rules")
    _check_table(document.get("data", {}), DATA_KEYS, "[data]")
    if not document.get("rule"):
        raise InputError("There are no rules. Add a [[rule]] table with a metric and a min.")
    rules = []
    for number, table in enumerate(document["rule"], 1):
        try:
            rules.append(_rule(table))
        except InputError as error:
            raise InputError(f"Rule {number}: {error}") from None
    return rules, dict(document.get("data", {}))


def _check_table(table: Any, types: Mapping[str, Any], where: str) -> None:
    if not isinstance(table, Mapping):
        raise InputError(f"{where} must be a table of keys and values, not {table!r}.")
    for key, value in table.items():
        if key not in types:
            raise unknown(f"key in {where}:", key, types)
        odd_number = types[key] in (_NUMBER, int) and (isinstance(value, bool) or value != value)
        if not isinstance(value, types[key]) or odd_number:
            kind = getattr(types[key], "__name__", types[key])
            raise InputError(f"In {where}, {key} must be of type {kind}, not {value!r}.")


def _rule(table: Mapping[str, Any]) -> Rule:
    _check_table(table, {f.name: _TYPES.get(f.name, str) for f in fields(Rule)}, "the rule")
    if "metric" not in table:
        raise InputError("It names no metric.")
    rule = Rule(**table)
    resolve(rule.metric)
    if "scope" in table:
        check_choice("scope", rule.scope, ["overall", "segments"])
    if rule.where and not rule.per_segment:
        raise InputError("where picks segments, so its scope cannot be 'overall'.")
    if (rule.baseline is None) == (rule.min is None and rule.max is None):
        raise InputError("It needs either min and/or max, or a baseline.")
    if rule.baseline is None and (stray := {"margin", "level", "cluster"} & set(table)):
        raise InputError(f"{min(stray)} only applies with a baseline.")
    if rule.min is not None and rule.max is not None and rule.min > rule.max:
        raise InputError("Its min is above its max.")
    if not 0 <= rule.margin < math.inf:
        raise InputError("margin is how much worse a model may be, so it must be 0 or more.")
    if rule.model is not None and rule.model == rule.baseline:
        raise InputError("Its model is its own baseline.")
    return rule
