import pickle

import numpy as np
import pytest
import sklearn
from sklearn.datasets import load_iris, make_classification
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import get_scorer
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import SVC, LinearSVC

import fastclf as fc
from fastclf.metrics import f1_score, metric_score, scorer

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
    with pytest.raises(fc.InputError, match="Did you mean"):
        scorer("lfit@top=0.1")


def test_many_classes_are_ranked_by_probability():
    x, y = load_iris(return_X_y=True)
    model = LogisticRegression(max_iter=500).fit(x, y)
    assert scorer("roc_auc")(model, x, y) == pytest.approx(get_scorer("roc_auc_ovr")(model, x, y))
    margins = LinearSVC().fit(x, y)
    assert scorer("average_precision")(margins, x, y) == pytest.approx(
        get_scorer("average_precision")(margins, x, y)
    )


@pytest.mark.parametrize("classes", [3, 4])
def test_one_vs_one_output_is_refused(classes):
    y, pairwise = np.arange(len(X)) % classes, SVC(decision_function_shape="ovo")
    search = GridSearchCV(SVC(), {"decision_function_shape": ["ovo"]}, cv=2)
    for model in (pairwise, make_pipeline(pairwise), search):
        with pytest.raises(fc.InputError, match="one-vs-one"):
            scorer("roc_auc")(model.fit(X, y), X, y)
    assert scorer("roc_auc")(pairwise.fit(X, Y), X, Y) > 0.9


@pytest.mark.parametrize("name", ["accuracy", "error_rate", "balanced_accuracy", "mcc", "kappa"])
def test_metrics_with_a_multiclass_meaning_point_to_it(name):
    y = Y + (X[:, 0] > 1)
    model = LogisticRegression().fit(X, y)
    with pytest.raises(fc.InputError, match="scoring="):
        scorer(name)
    with pytest.raises(fc.InputError, match="scoring="):
        scorer(f"{name}@0.5")(model, X, y)
    assert abs(scorer(f"{name}@0.5", pos_label=1)(model, X, y)) <= 1


def test_metadata_routing():
    weights = 1 + 9 * (X[:, 0] > 0)

    def scores(scoring, name="sample_weight"):
        model = LogisticRegression().set_fit_request(sample_weight=name == "sample_weight")
        options = {"scoring": scoring, "params": {name: weights}, "error_score": "raise"}
        return cross_val_score(model, X, Y, cv=2, **options)

    with pytest.raises(RuntimeError, match="routing"):
        scorer("roc_auc").set_score_request(sample_weight=True)
    with sklearn.config_context(enable_metadata_routing=True):
        with pytest.raises(UnsetMetadataPassedError, match="set_score_request"):
            scores(scorer("roc_auc"))
        with pytest.raises(ValueError, match="alias"):
            scorer("roc_auc").set_score_request(sample_weight="no name")
        for request, name in ((True, "sample_weight"), (False, "sample_weight"), ("w", "w")):
            ours, theirs = (
                pickle.loads(pickle.dumps(make("roc_auc").set_score_request(sample_weight=request)))
                for make in (scorer, get_scorer)
            )
            assert scores(ours, name) == pytest.approx(scores(theirs, name))


def test_xgboosts_empty_weights_are_none():
    empty = np.empty(0, np.float32)
    assert metric_score("roc_auc", [0, 1, 0, 1], [1, 2, 3, 4], sample_weight=empty) == 0.75
