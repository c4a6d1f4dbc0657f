"""The rows of `intervals` and `compare`."""

import math

import numpy as np

from fastclf.engine.types import Array, FloatArray
from fastclf.inference import bounds
from fastclf.inference.influence import Noise
from fastclf.inference.study import Fit, Study
from fastclf.measures.lines import Cell, Labels, Lines
from fastclf.measures.points import Point

BIAS_FACTOR = 2.0
"""Resampling shows about half of a maximum's bias: 0.59 in cube-root theory, 0.52 simulated."""

_FLAT = 1e-12  # a standard error that is only rounding
_LARGE = 30  # of each class: from here a paired DeLong test is the usual z test


def intervals(study: Study) -> list[Lines]:
    """One set of rows for each measure."""
    with np.errstate(all="ignore"):
        found = zip(study.fits[0], study.noises()[0], study.methods, strict=True)
        return [_interval(study, *each) for each in found]


def comparisons(study: Study) -> list[list[Lines]]:
    """By model, then by measure."""
    with np.errstate(all="ignore"):
        return [
            [
                _comparison(study, *each)
                for each in zip(fits, study.fits[0], noises, study.methods, strict=True)
            ]
            for fits, noises in zip(study.fits[1:], study.noises(), strict=True)
        ]


def _interval(study: Study, fit: Fit, noise: Noise, method: str) -> Lines:
    level, (low, high), estimate = study.options.level, fit.measure.range, fit.estimate
    label: str | Labels = method
    if study.options.method == "delong":  # the textbook interval
        lower, upper = bounds.symmetric(estimate, bounds.critical(level) * noise.std_error)
    else:
        error = noise.std_error
        if method == "delong":
            error = bounds.steadied(estimate, error, low, high, study.sizes)
        margin = bounds.critical(level, _freedom(noise)) * error
        least, most = _plausible(fit, estimate, noise)
        lower, upper = plain = least - margin, most + margin
        if not fit.measure.metric.biased:
            lower, upper = bounds.shaped(estimate, margin, low, high, logit=method == "delong")
        label = "delong-logit" if method == "delong" else method
        if (blind := _is_flat(noise, estimate) | _at_an_end(fit)).any():
            least, most = _unseen(study, fit)
            lower = np.where(blind, np.minimum(least, plain[0]), lower)
            upper = np.where(blind, np.maximum(most, plain[1]), upper)
            label = Labels((label, "wilson"), blind & study.enough)
    columns: dict[str, Cell] = {"metric": fit.measure.name, "estimate": estimate}
    spread = _spread(study, estimate, noise, lower.clip(low, high), upper.clip(low, high))
    return Lines(columns | spread | _method(label, noise))


def _comparison(study: Study, fit: Fit, baseline: Fit, noise: Noise, method: str) -> Lines:
    level, (low, high) = study.options.level, fit.measure.range
    difference, freedom = fit.estimate - baseline.estimate, _freedom(noise)
    label: str | Labels = method
    if method == "delong":
        textbook = (study.sizes.min(axis=0) >= _LARGE) | (study.options.method == "delong")
        freedom, label = (
            np.where(textbook, math.inf, freedom),
            Labels(("delong-t", method), textbook),
        )
    (least, most), flat = _plausible(fit, difference, noise), _is_flat(noise, fit.estimate)
    margin = bounds.critical(level, freedom) * noise.std_error
    lower, upper = least - margin, most + margin
    differs = np.abs(difference) > _FLAT * np.abs(fit.estimate)
    statistic = np.where(flat & ~differs, 0, np.clip(0, least, most) / noise.std_error)
    blind = flat & (differs | _at_an_end(fit) | _may_agree_by_chance(study, fit))
    if blind.any() and study.options.method != "delong":
        # The sample shows no spread, so each model's own room for doubt stands in for it.
        (a_low, a_high), (b_low, b_high) = _unseen(study, fit), _unseen(study, baseline)
        down = np.hypot(fit.estimate - a_low, b_high - baseline.estimate)
        up = np.hypot(a_high - fit.estimate, baseline.estimate - b_low)
        lower, upper = np.where(blind, [difference - down, difference + up], [lower, upper])
        stand_in = difference / np.where(difference > 0, down, up) * bounds.critical(level)
        statistic, freedom = (
            np.where(blind, stand_in, statistic),
            np.where(blind, math.inf, freedom),
        )
        names, index = label if isinstance(label, Labels) else ((label,), 0)
        label = Labels((*names, "wilson"), np.where(blind & study.enough, len(names), index))
    lower, upper = np.clip([lower, upper], low - high, high - low)
    spread = _spread(study, difference, noise, lower, upper)
    p = np.where(np.isnan(spread["lower"]), np.nan, bounds.p_value(statistic, freedom))
    columns: dict[str, Cell] = {"metric": fit.measure.name, "difference": difference}
    return Lines(columns | spread | {"p_value": p, "p_adjusted": p} | _method(label, noise))


def _freedom(noise: Noise) -> FloatArray:
    """Whole degrees, so that few quantiles are needed; and at least one."""
    return np.fmax(np.floor(noise.freedom + 1e-6), 1)


def _plausible(fit: Fit, value: FloatArray, noise: Noise) -> bounds.Bounds:
    """From a value to its bias-corrected self. The correction is too noisy to take outright."""
    corrected = value - BIAS_FACTOR * noise.bias if fit.measure.metric.biased else value
    return np.minimum(value, corrected), np.maximum(value, corrected)


def _is_flat(noise: Noise, estimate: FloatArray) -> Array:
    return noise.std_error <= _FLAT * np.abs(estimate)


def _at_an_end(fit: Fit) -> Array:
    low, high = fit.measure.range
    return np.isclose(fit.estimate, low, _FLAT, 0) | np.isclose(fit.estimate, high, _FLAT, 0)


def _may_agree_by_chance(study: Study, fit: Fit) -> Array | bool:
    """Whether two models could well make the same decisions on these rows, yet differ on others."""
    if not isinstance(point := fit.measure.recipe.reduction, Point):
        return False
    cells = point.select(fit.columns, fit.ranking).confusion
    return ~np.all(cells, axis=0) | (study.sizes.min(axis=0) < _LARGE)


def _unseen(study: Study, fit: Fit) -> bounds.Bounds:
    return bounds.unseen(fit.measure, fit.columns, fit.ranking, study.sizes, study.options.level)


def _spread(
    study: Study, value: FloatArray, noise: Noise, lower: FloatArray, upper: FloatArray
) -> dict[str, FloatArray]:
    """The interval always holds its estimate, and is null where the data cannot tell."""
    known = study.enough & np.isfinite(value) & np.isfinite(noise.std_error) & ~np.isnan(lower)
    found = noise.std_error, np.minimum(lower, value), np.maximum(upper, value)
    return dict(zip(("std_error", "lower", "upper"), np.where(known, found, np.nan), strict=True))


def _method(label: str | Labels, noise: Noise) -> dict[str, str | Labels | Array]:
    undefined = np.zeros(len(noise.std_error)) if noise.undefined is None else noise.undefined
    return {"method": label, "undefined_resamples": undefined.astype(np.int64)}
