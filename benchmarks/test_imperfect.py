"""The machinery of ``python -m benchmarks.imperfect``, on tiny networks."""

import pytest

import mlic_fast as mf
from benchmarks.imperfect.measures import Trials
from tests.fixtures import make_squares
from tests.inference.common import SMALL


@pytest.mark.slow
def test_each_trial_runs(tmp_path):
    data = mf.read_labels(make_squares(tmp_path / "images", 160))
    settings = SMALL | {"model": "linear", "epochs": 40, "lr": 0.03}
    trials = Trials(data.subset(range(120)), data.subset(range(120, 160)), tmp_path, settings)
    (audit,), (missing,) = trials.audit(0, 5, with_cleanlab=False), trials.missing(0)
    assert audit["audit"] >= 5 and len(missing) == 4
    recall, precision, *calibrations = trials.decisions(0, 0.6)
    assert recall["set"] == precision["set"] == 3 and len(calibrations) == 2
