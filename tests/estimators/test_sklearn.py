import pytest
from helpers import table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import delm

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

# It makes any table an image.
ONE_ROW = {"filter_size": 1, "pool_size": 1, "image_shape": (1, -1)}


def expected_failures(estimator):
    if not type(estimator).__name__.startswith("FeedbackAlignment"):
        return {}
    reason = "Repeated rows fall into other minibatches than one weighted row."
    return {
        f"check_sample_weight_equivalence_on_{kind}_data": reason for kind in ("dense", "sparse")
    }


@parametrize_with_checks(
    [
        delm.RandomFeatures(20),
        delm.RocketFeatures(20),
        delm.ELMClassifier(50),
        delm.ELMRegressor(50),
        delm.ELMAutoencoder(5),
        delm.SparseELMAutoencoder(5),
        delm.MLELMClassifier((12, 50)),
        delm.HELMClassifier((12, 50)),
        delm.MLMOELMClassifier((5, 8), max_iter=1),
        delm.MLMOELMRegressor((5, 8), max_iter=1),
        delm.LRFFeatures(4, **ONE_ROW),
        delm.LRFAutoencoder(4, **ONE_ROW),
        delm.LRFELMClassifier(8, activation="relu", n_hidden=30, **ONE_ROW),
        delm.FeedbackAlignmentClassifier(20, max_iter=3, learning_rate=0.02),
        delm.ConceptorClassifier(20),
        delm.conceptors.ConceptorFilter(),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@parametrize_with_checks(
    [
        delm.MLELMRegressor((12, 50)),
        delm.HELMRegressor((12, 50)),
        delm.LRFELMRegressor(8, activation="relu", **ONE_ROW),
        delm.FeedbackAlignmentRegressor(20, max_iter=3, learning_rate=0.02),
        delm.MOELMAutoencoder(5, max_iter=1),
        delm.StackedELMAutoencoder((5, 4)),
    ],
    expected_failed_checks=expected_failures,
)
def test_estimator_checks_of_close_relatives(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    X, y, _ = table()
    pipeline = make_pipeline(delm.RandomFeatures(random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"randomfeatures__n_hidden": [1, 40]}, cv=2).fit(X, y)
    assert search.best_params_ == {"randomfeatures__n_hidden": 40}
