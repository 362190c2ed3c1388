import pytest
from helpers import table
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import delm

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@parametrize_with_checks(
    [
        delm.RandomFeatures(20),
        delm.ELMClassifier(50),
        delm.ELMRegressor(50),
        delm.ELMAutoencoder(5),
        delm.SparseELMAutoencoder(5),
        delm.StackedELMAutoencoder((5, 4)),
        delm.MLELMClassifier((12, 50)),
        delm.MLELMRegressor((12, 50)),
        delm.HELMClassifier((12, 50)),
        delm.HELMRegressor((12, 50)),
        delm.MOELMAutoencoder(5, max_iter=1),
        delm.MLMOELMClassifier((5, 8), max_iter=1),
        delm.MLMOELMRegressor((5, 8), max_iter=1),
    ]
)
def test_estimator_checks(estimator, check):
    check(estimator)


def test_grid_search_over_a_pipeline():
    X, y, _ = table()
    pipeline = make_pipeline(delm.RandomFeatures(random_state=0), LogisticRegression())
    search = GridSearchCV(pipeline, {"randomfeatures__n_hidden": [1, 40]}, cv=2).fit(X, y)
    assert search.best_params_ == {"randomfeatures__n_hidden": 40}
