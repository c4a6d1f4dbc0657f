"""Rules, read strictly: a misspelt key must never turn a rule off."""

import math
import tomllib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from pathlib import Path
from typing import Any

from fastclf.errors import InputError, check_choice, unknown
from fastclf.inference.settings import Settings
from fastclf.measures import Metric, resolve

Rules = str | PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]

DATA_KEYS = {
    **dict.fromkeys(("label", "weight", "group", "amount", "missing", "encoding", "sheet"), str),
    **dict.fromkeys(("score", "by", "slices", "grades", "grades_for"), str | list),
    **dict.fromkeys(("from_logits", "overall"), bool),
    "slice_bins": int,
    "pos_label": str | int | float,
    "classes": list,
    "higher_is_positive": bool | dict,
}
"""What the `[data]` table may say of the file, for the command line."""

_KINDS = {
    "bounds": ("min", "max"),
    "baseline": ("baseline", "margin", "level", "cluster"),
    "contrast": ("over", "reference", "within", "margin", "min_ratio", "level", "cluster"),
    "drift": ("over", "reference", "within", "max", "bins"),
    "drop": ("max_drop",),
}
"""The keys that belong to each kind of rule. All other keys go with any."""

_NUMBER = int | float
_TYPES: dict[str, Any] = {
    **dict.fromkeys(("min", "max", "margin", "min_ratio", "max_drop", "level"), _NUMBER),
    **dict.fromkeys(("min_rows", "min_positives", "bins"), int),
    "where": dict,
    "model": str | int,
    "reference": object,
    "within": str | list,
}


@dataclass(frozen=True)
class Rule:
    metric: str
    name: str = ""
    severity: str = "fail"
    min: float | None = None
    max: float | None = None
    max_drop: float | None = None
    baseline: str | None = None
    over: str | None = None
    reference: Any = None
    within: str | list[str] | None = None
    bins: int | None = None
    margin: float = 0.0
    min_ratio: float | None = None
    level: float = 0.95
    cluster: str | None = None
    model: str | int | None = None
    scope: str = ""
    where: dict[str, Any] = field(default_factory=dict)
    min_rows: int = 0
    min_positives: int = 0

    @property
    def kind(self) -> str:
        if self.metric == "psi":
            return "drift"
        if self.over is not None:
            return "contrast"
        if self.baseline is not None:
            return "baseline"
        return "bounds" if self.max_drop is None else "drop"

    @property
    def definition(self) -> Metric:
        return resolve(self.metric).metric

    @property
    def per_segment(self) -> bool:
        implied = bool(self.where or self.over or self.min_rows or self.min_positives)
        return self.scope == "segments" if self.scope else implied

    @property
    def demand(self) -> str:
        reference = f"{self.over}={'+'.join(map(str, listed(self.reference)))}"
        match self.kind:
            case "contrast" if self.min_ratio is not None:
                return f"at least {self.min_ratio:g} times as good as {reference}"
            case "contrast" | "baseline":
                return f"no worse than {self.baseline or reference} by more than {self.margin:g}"
            case "drift":
                return f"<= {self.max:g} against {reference}"
            case "drop":
                return f"no worse than saved by more than {self.max_drop:g}"
        bounds = (">=", self.min), ("<=", self.max)
        return " and ".join(f"{sign} {bound:g}" for sign, bound in bounds if bound is not None)

    @property
    def title(self) -> str:
        return self.name or f"{self.metric} {self.demand}"


def listed(value: Any) -> list[Any]:
    """One value or several."""
    return list(value) if isinstance(value, list | tuple) else [value]


def read(source: Rules) -> tuple[list[Rule], dict[str, Any]]:
    """The rules, and the `[data]` table, of a TOML file or of the same thing as Python objects."""
    document: Any = source
    if isinstance(source, str | PathLike):
        try:
            document = tomllib.loads(Path(source).read_text("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            reason = "they are nested too deeply." if isinstance(error, RecursionError) else error
            raise InputError(f"Cannot read the rules in {str(source)!r}: {reason}") from None
    if not isinstance(document, Mapping):
        document = {"rule": list(document) if isinstance(document, Iterable) else document}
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
    _check_keys(rule, set(table))
    _check_values(rule)
    if "scope" in table:
        check_choice("scope", rule.scope, ["overall", "segments"])
    if (rule.where or rule.over) and not rule.per_segment:
        raise InputError("where and over are about segments, so the scope cannot be 'overall'.")
    ideal = None if rule.kind == "drift" else rule.definition.ideal
    if ideal is not None and rule.kind in ("baseline", "contrast"):
        raise InputError(
            f"{rule.metric!r} is best at {ideal:g}, so a difference is neither better nor worse. "
            "Give it a min and a max, or a max_drop."
        )
    return rule


def _check_keys(rule: Rule, given: set[str]) -> None:
    if rule.kind == "drift" and not given >= {"over", "reference", "max"}:
        raise InputError("A rule on psi needs over, reference and max.")
    if rule.kind == "contrast" and "reference" not in given:
        raise InputError("over needs a reference: the value that the others are set against.")
    own = _KINDS[rule.kind]
    strays = sorted(given & {key for keys in _KINDS.values() for key in keys} - set(own))
    if rule.kind == "bounds" and not given & set(own):
        raise InputError("It needs either min and/or max, a baseline, over or max_drop.")
    if strays and rule.kind == "bounds":
        needed = "a baseline or over" if strays[0] in _KINDS["baseline"] else "over"
        needed = "psi" if strays[0] == "bins" else needed
        raise InputError(f"{strays[0]} only applies with {needed}.")
    if strays:
        raise InputError(f"{strays[0]} does not go with {own[0]} here. Write a rule for each.")
    if given >= {"margin", "min_ratio"}:
        raise InputError("It has both margin and min_ratio. Write a rule for each.")


def _check_values(rule: Rule) -> None:
    check_choice("severity", rule.severity, ["fail", "warn"])
    Settings(rule.level)
    if rule.min is not None and rule.max is not None and rule.min > rule.max:
        raise InputError("Its min is above its max.")
    for key, allowance in (("margin", rule.margin), ("max_drop", rule.max_drop or 0)):
        if not 0 <= allowance < math.inf:
            raise InputError(f"{key} is how much worse a result may be, so it must be 0 or more.")
    if rule.min_ratio is not None and not 0 < rule.min_ratio < math.inf:
        raise InputError("min_ratio must be above 0, such as 0.8.")
    if rule.bins is not None and rule.bins < 2:
        raise InputError("bins must be 2 or more, since nothing drifts within one bin.")
    if rule.model is not None and rule.model == rule.baseline:
        raise InputError("Its model is its own baseline.")
