"""scikit-learn's classification metrics, under its signatures and conventions, on our engine.

>>> from fastclf.metrics import roc_auc_score
>>> roc_auc_score([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
0.75
"""

from fastclf.metrics.areas import auc, average_precision_score, roc_auc_score
from fastclf.metrics.conventions import UndefinedMetricWarning
from fastclf.metrics.curves import (
    confusion_matrix_at_thresholds,
    det_curve,
    precision_recall_curve,
    roc_curve,
)
from fastclf.metrics.decisions import (
    accuracy_score,
    balanced_accuracy_score,
    confusion_matrix,
    matthews_corrcoef,
)
from fastclf.metrics.fscores import (
    f1_score,
    fbeta_score,
    precision_recall_fscore_support,
    precision_score,
    recall_score,
)
from fastclf.metrics.losses import brier_score_loss, log_loss
from fastclf.metrics.scorers import metric_score, scorer

__all__ = [
    "UndefinedMetricWarning",
    "accuracy_score",
    "auc",
    "average_precision_score",
    "balanced_accuracy_score",
    "brier_score_loss",
    "confusion_matrix",
    "confusion_matrix_at_thresholds",
    "det_curve",
    "f1_score",
    "fbeta_score",
    "log_loss",
    "matthews_corrcoef",
    "metric_score",
    "precision_recall_curve",
    "precision_recall_fscore_support",
    "precision_score",
    "recall_score",
    "roc_auc_score",
    "roc_curve",
    "scorer",
]
