import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference._data.schedule import Schedule
from dflash_reference._data.token_store import Sample


@given(count=st.integers(1, 9), batch=st.integers(1, 5), seed=st.integers(0, 2**70))
def test_each_epoch_visits_each_sample_once(count, batch, seed):
    schedule = Schedule(count, 3 * count, batch, seed)
    visits = [
        schedule.sample_at(at) for step in range(schedule.steps) for at in schedule.positions(step)
    ]
    assert np.sort(np.reshape(visits, (3, count))).tolist() == [list(range(count))] * 3


def test_anchors_are_fresh_sorted_and_followed_by_a_supervised_token():
    sample = Sample(np.zeros(60, np.int32), np.arange(60) % 20 >= 10)
    allowed = [position for position in range(59) if 10 <= position % 20 < 19]
    schedule = Schedule(1, 9, 1, seed=0)
    first, second = (schedule.anchors_at(position, sample, 8).tolist() for position in (0, 1))
    assert first != second
    assert first == sorted(set(first) & set(allowed))
    assert len(first) == 8
    assert schedule.anchors_at(0, sample, 100).tolist() == allowed
