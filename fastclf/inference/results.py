"""The rows of `intervals` and `compare`."""

import math

import numpy as np

from fastclf.engine.types import Array, FloatArray
from fastclf.inference import bounds
from fastclf.inference.bounds import SIDES
from fastclf.inference.noise import Noise
from fastclf.inference.study import ROUNDING, Fit, Study, is_flat
from fastclf.measures.lines import Cell, Labels, Lines

_LARGE = 30  # of each class: from here a paired DeLong test is the usual z test


def intervals(study: Study) -> list[Lines]:
    """One set of rows for each measure."""
    with np.errstate(all="ignore"):
        return [_interval(study, index) for index in range(len(study.methods))]


def comparisons(study: Study) -> list[list[Lines]]:
    """By model, then by measure."""
    with np.errstate(all="ignore"):
        return [
            [_comparison(study, model, index) for index in range(len(study.methods))]
            for model in range(1, len(study.models))
        ]


def _interval(study: Study, index: int) -> Lines:
    fit, noise, method = study.fits[0][index], study.noise(0, index), study.methods[index]
    level, metric, room = study.settings.level, fit.measure.metric, fit.room
    label: str | Labels = method
    if study.settings.method == "delong":
        margins = bounds.difference_margins(textbook(noise), level)
    else:
        if method == "delta" and metric.family == "confusion" and study.clustering is None:
            noise = noise._replace(freedom=np.full_like(noise.freedom, math.inf))  # as Wilson's
        # An unseen row could do anything to an unbounded metric, so only the sample can tell.
        unbounded = np.isinf(noise.reach) & ~is_flat(noise, fit)
        noise = noise._replace(reach=np.where(unbounded, 0, noise.reach))
        if metric.biased:  # such an estimate stays away from 0 even if the truth is there
            margins = bounds.difference_margins(noise, level)
        else:
            margins = bounds.margins(noise, level, room)
        if method == "delong" or math.isinf(fit.measure.range[1]):
            margins = np.maximum(margins, bounds.scaled_margins(noise, level, room))
        label = _label(("delong-logit" if method == "delong" else method,), 0, noise, fit)
    columns: dict[str, Cell] = {"metric": fit.measure.name, "estimate": fit.estimate}
    ends = (fit.estimate + SIDES * margins).clip(*fit.measure.range)
    return Lines(columns | spread(fit.estimate, noise, ends) | _method(label, noise))


def _comparison(study: Study, model: int, index: int) -> Lines:
    fit, noise, method = study.fits[model][index], study.noise(model, index), study.methods[index]
    difference = fit.estimate - study.fits[0][index].estimate
    label: str | Labels = method
    if study.settings.method == "delong":
        noise = textbook(noise)
    elif method == "delong":
        large = study.sizes.effective.min(axis=0) >= _LARGE
        noise = noise._replace(freedom=np.where(large, math.inf, noise.freedom))
        label = _label(("delong-t", method), large, noise, fit)
    else:
        label = _label((method,), 0, noise, fit)
    columns: dict[str, Cell] = {"metric": fit.measure.name, "difference": difference}
    return Lines(
        columns | test(difference, fit, noise, study.settings.level) | _method(label, noise)
    )


def textbook(noise: Noise) -> Noise:
    """For the symmetric interval and the z test."""
    zero = np.zeros_like(noise.variance)
    return Noise.of(noise.variance, zero, np.array([zero, zero]), zero + math.inf)


def test(difference: FloatArray, fit: Fit, noise: Noise, level: float) -> dict[str, FloatArray]:
    low, high = fit.measure.range
    ends = difference + SIDES * bounds.difference_margins(noise, level)
    found = spread(difference, noise, ends.clip(low - high, high - low))
    real = np.abs(difference) > ROUNDING * np.abs(fit.estimate)
    p = np.where(np.isnan(found["lower"]), np.nan, bounds.p_value(difference * real, noise))
    return found | {"p_value": p, "p_adjusted": p}


def spread(value: FloatArray, noise: Noise, ends: FloatArray) -> dict[str, FloatArray]:
    """The interval always holds its estimate, and is null where the data cannot tell."""
    known = np.isfinite([value, noise.variance, *noise.reach]).all(axis=0)
    found = np.sqrt(noise.variance), np.minimum(ends[0], value), np.maximum(ends[1], value)
    return dict(zip(("std_error", "lower", "upper"), np.where(known, found, np.nan), strict=True))


def _label(names: tuple[str, ...], index: Array | int, noise: Noise, fit: Fit) -> Labels:
    """A sample with no spread has only unseen rows to go by."""
    unseen = is_flat(noise, fit) & noise.reach.any(axis=0)
    return Labels((*names, "wilson"), np.where(unseen, len(names), index))


def _method(label: str | Labels, noise: Noise) -> dict[str, str | Labels | Array]:
    return {"method": label, "undefined_resamples": noise.undefined.astype(np.int64)}
