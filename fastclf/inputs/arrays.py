"""Arrays, as the named columns of a table."""

from collections.abc import Iterable, Mapping
from typing import Any

from fastclf.errors import InputError, InputTypeError
from fastclf.inputs.request import Key


def as_columns(
    y_true: Any,
    y_score: Any,
    sample_weight: Any = None,
    by: Any = None,
    group: Any = None,
    amount: Any = None,
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The arrays by name, and the fields of a `Request` that name them."""
    scores = _named(y_score, "score") if isinstance(y_score, Mapping) else {"score": y_score}
    keys = {} if by is None else _named(by, "by")
    others = {"y_true": y_true, "sample_weight": sample_weight, "group": group, "amount": amount}
    columns = {name: values for name, values in others.items() if values is not None}
    roles = {
        role: name if name in columns else None
        for role, name in zip(("label", "weight", "group", "amount"), others, strict=True)
    }
    for name, values in (*scores.items(), *keys.items()):
        if name in columns:
            raise InputError(f"Two of the arrays would be called {name!r}. Rename one.")
        columns[name] = values
    check_indexes(columns)
    by_keys = tuple(Key(name, (name,)) for name in keys)
    return columns, {**roles, "scores": tuple(scores), "by_keys": by_keys}


def as_classes(classes: Any) -> tuple[Any, ...]:
    """As plain Python values, which an array's items are not."""
    if classes is None:
        return ()
    if isinstance(classes, str) or not isinstance(classes, Iterable):
        raise InputTypeError(f"classes takes a list of labels, not {classes!r}.")
    return tuple(classes.tolist() if hasattr(classes, "tolist") else classes)


def _named(arrays: Any, option: str) -> dict[str, Any]:
    """A dictionary or frame of arrays; or one array, which takes the option's name."""
    if not (isinstance(arrays, Mapping) or hasattr(arrays, "columns")):
        return {option: arrays}
    names = list(arrays if isinstance(arrays, Mapping) else arrays.columns)
    if not all(isinstance(name, str) for name in names):
        raise InputTypeError(f"The names in {option} must be text, not {names}.")
    return {name: arrays[name] for name in names}


def check_indexes(columns: Mapping[str, Any]) -> None:
    """Rows pair by position. pandas users expect labels to pair, so the two must not disagree."""
    indexes = [(name, values.index) for name, values in columns.items() if hasattr(values, "iloc")]
    for i, (name, index) in enumerate(indexes):
        for other_name, other in indexes[:i]:
            same_size = len(index) == len(other)
            if same_size and not index.equals(other) and index.isin(other).all():
                raise InputError(
                    f"{other_name!r} and {name!r} have the same index labels in another order. "
                    "Align them with .reindex() or .loc, or pass .to_numpy() to pair by position."
                )
