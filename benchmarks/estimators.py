"""Cross-validated scores and fit times of the estimators, against scikit-learn's MLP.

    python benchmarks/estimators.py [data set ...] [--seeds N] [--search]

Both sides have their default settings, a StandardScaler in front, and the same folds and seeds.
Each contender gets a new process for each data set, so the first fit pays for all compiling.
"""

import argparse
import importlib
import warnings
from functools import partial

import numpy as np
from harness import in_own_process, print_header, print_row, seconds
from scipy import ndimage
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold, StratifiedKFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

FOLDS = 5
GRID = {"alpha": [1e-4, 1e-2, 1.0], "learning_rate_init": [0.001, 0.005]}
CONTENDERS = ("tinygrad_mlp.estimators", "sklearn.neural_network")
SCORE_MARGIN = 0.01
SPEED_UP_GOALS = {"digits": 5, "digits_784": 2}


def bundled(load, splitter, seed):
    x, y = load(return_X_y=True)
    return x, y, list(splitter(FOLDS, shuffle=True, random_state=seed).split(x, y))


def wide_digits(seed, copies=3):
    """Data of MNIST's width that needs no download: the digits enlarged, turned and moved."""
    rng = np.random.default_rng(0)
    digits = datasets.load_digits()

    def distorted(image):
        large = np.pad(ndimage.zoom(image, 2.5, order=1), 4)
        turned = ndimage.rotate(large, rng.uniform(-15, 15), reshape=False, order=1)
        return ndimage.shift(turned, rng.uniform(-2, 2, 2), order=1).ravel()

    sources = np.tile(np.arange(len(digits.target)), copies)
    x, y = np.array([distorted(image) for image in digits.images[sources]]), digits.target[sources]
    # The copies of an image stay in one fold, or the test rows would have been seen in training.
    folds = GroupKFold(FOLDS, shuffle=True, random_state=seed).split(x, y, sources)
    return x, y, list(folds)


PROBLEMS = {
    "iris": ("MLPClassifier", partial(bundled, datasets.load_iris, StratifiedKFold)),
    "wine": ("MLPClassifier", partial(bundled, datasets.load_wine, StratifiedKFold)),
    "cancer": ("MLPClassifier", partial(bundled, datasets.load_breast_cancer, StratifiedKFold)),
    "digits": ("MLPClassifier", partial(bundled, datasets.load_digits, StratifiedKFold)),
    "digits_784": ("MLPClassifier", wide_digits),
    "diabetes": ("MLPRegressor", partial(bundled, datasets.load_diabetes, KFold)),
    "linnerud": ("MLPRegressor", partial(bundled, datasets.load_linnerud, KFold)),
}


def measure(module, problem, seed):
    """The mean score, the seconds of the first fit, and the mean seconds of all the fits."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    name, load = PROBLEMS[problem]
    estimator = getattr(importlib.import_module(module), name)(random_state=seed)
    x, y, folds = load(seed)
    pipeline = make_pipeline(StandardScaler(), estimator)
    results = cross_validate(pipeline, x, y, cv=folds, error_score="raise")
    return results["test_score"].mean(), results["fit_time"][0], results["fit_time"].mean()


def measure_search(module, problem):
    """The best score of a search over GRID, its seconds, and its seconds when it is repeated."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    name, load = PROBLEMS[problem]
    x, y, folds = load(0)
    search = GridSearchCV(
        getattr(importlib.import_module(module), name)(random_state=0), GRID, cv=folds
    )
    times = [seconds(search.fit, StandardScaler().fit_transform(x), y) for _ in range(2)]
    return search.best_score_, *times


def compare_searches(problem):
    runs = [in_own_process(measure_search, contender, problem) for contender in CONTENDERS]
    scores, *times = np.transpose(runs)
    return [problem, "{:.3f} / {:.3f}".format(*scores), *map(side_by_side, times)]


def side_by_side(times):
    return f"{times[0]:.3f} / {times[1]:.3f} ({times[1] / times[0]:.1f}x)"


def compare(problem, seeds):
    """One row of the table."""
    runs = [
        [in_own_process(measure, c, problem, seed) for c in CONTENDERS] for seed in range(seeds)
    ]
    scores, first, mean = np.mean(runs, axis=0).T
    is_fast = min(first[1] / first[0], mean[1] / mean[0]) >= SPEED_UP_GOALS.get(problem, 0)
    is_accurate = scores[0] >= scores[1] - SCORE_MARGIN
    times = map(side_by_side, (first, mean))
    verdict = "met" if is_fast and is_accurate else "MISSED"
    return [problem, f"{scores[0]:.3f} / {scores[1]:.3f}", *times, verdict]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("problems", nargs="*", help=f"some of {', '.join(PROBLEMS)}")
    parser.add_argument("--seeds", type=int, default=3, help="how many runs to average")
    parser.add_argument("--search", action="store_true", help="time a grid search instead")
    arguments = parser.parse_args()
    if unknown := set(arguments.problems) - set(PROBLEMS):
        parser.error(f"unknown data sets {sorted(unknown)}; choose from {list(PROBLEMS)}")

    title = "Each cell is tinygrad_mlp / scikit-learn. The score is accuracy, or R² for regression."
    if arguments.search:
        print_header(title, "data set", "best score", "first search, s", "again, s")
    else:
        print_header(title, "data set", "score", "first fit, s", "mean fit, s", "goals")
    for problem in arguments.problems or PROBLEMS:
        print_row(
            *compare_searches(problem) if arguments.search else compare(problem, arguments.seeds)
        )


if __name__ == "__main__":
    main()
