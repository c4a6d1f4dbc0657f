import pickle

import pytest
from sklearn.datasets import make_classification
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV
from sklearn.svm import LinearSVC

import fastclf as fc
from fastclf.metrics import f1_score, scorer

X, Y = make_classification(400, n_informative=4, weights=[0.8], random_state=0)


def test_a_real_grid_search_in_two_processes():
    @fc.confusion_metric
    def my_recall(c):
        return c.tp / (c.tp + c.fn)

    pairs = {
        "roc_auc": "roc_auc",
        "brier": "neg_brier_score",
        "f1@0.5": "f1",
        "my_recall@0.5": "recall",
    }
    scoring = {f"ours {name}": scorer(name) for name in (*pairs, "lift@top=0.1")}
    scoring |= {name: name for name in pairs.values()}
    search = GridSearchCV(
        LogisticRegression(),
        {"C": [1e-6, 1]},
        scoring=scoring,
        refit="ours lift@top=0.1",
        n_jobs=2,
        error_score="raise",
    ).fit(X, Y, sample_weight=1 + (X[:, 0] > 0))
    for ours, theirs in pairs.items():
        assert search.cv_results_[f"mean_test_ours {ours}"] == pytest.approx(
            search.cv_results_[f"mean_test_{theirs}"]
        )
    assert search.best_score_ > 1


def test_pickling():
    model = LogisticRegression().fit(X, Y)
    for name in ("lift@top=0.1", "gini", "f0.5@k=20"):
        assert pickle.loads(pickle.dumps(scorer(name)))(model, X, Y) == scorer(name)(model, X, Y)
    assert pickle.loads(pickle.dumps(f1_score)) is f1_score


def test_other_estimators_and_targets():
    margins = LinearSVC().fit(X, Y)
    assert scorer("roc_auc", pos_label=0)(margins, X, Y) == pytest.approx(
        get_scorer("roc_auc")(margins, X, Y)
    )
    for name in ("brier", "f1@0.5"):
        with pytest.raises(fc.InputError, match="predict_proba"):
            scorer(name)(margins, X, Y)
    three = Y + (X[:, 0] > 1)
    model = LogisticRegression().fit(X, three)
    assert scorer("average_precision")(model, X, three) == pytest.approx(
        get_scorer("average_precision")(model, X, three)
    )
    with pytest.raises(fc.InputError, match="Did you mean"):
        scorer("lfit@top=0.1")
