import math
import statistics

import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from pytest_opprof.judge.estimators import Noise, Score, difference

scores = st.lists(st.floats(-5, 15).map(Score), min_size=2, max_size=8)


@given(scores, scores)
def test_no_interval_is_narrower_than_students(new, old):
    low, high = difference(new, old, Noise(prior=0.02, weight=5, shared=0.0)).interval
    freedom = len(new) + len(old) - 2
    squares = sum(statistics.variance(s.value for s in g) * (len(g) - 1) for g in (new, old))
    error = math.sqrt(squares / freedom * (1 / len(new) + 1 / len(old)))
    assert high - low >= 2 * scipy.stats.t.ppf(0.95, freedom) * error - 1e-9
