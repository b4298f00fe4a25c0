import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from dflash_reference._data.schedule import Mix, Schedule
from dflash_reference._data.token_store import Sample


@given(count=st.integers(1, 9), batch=st.integers(1, 5), seed=st.integers(0, 2**70))
def test_each_epoch_visits_each_sample_once(count, batch, seed):
    schedule = Schedule(count, 3 * count, batch, seed)
    visits = [
        schedule.sample_at(at) for step in range(schedule.steps) for at in schedule.positions(step)
    ]
    assert np.sort(np.reshape(visits, (3, count))).tolist() == [list(range(count))] * 3


@given(
    datasets=st.lists(st.tuples(st.integers(1, 9), st.floats(0.01, 50)), min_size=2, max_size=5),
    length=st.integers(0, 90),
)
def test_a_mix_keeps_its_shares_and_uses_up_a_dataset_before_repeating_it(datasets, length):
    sizes, weights = zip(*datasets, strict=True)
    schedule = Schedule(sum(sizes), length, 1, 0, Mix(sizes, weights))
    visits = np.array([schedule.sample_at(at) for at in range(length)], int)
    owners = np.repeat(np.arange(len(sizes)), sizes)[visits]
    for dataset, (size, weight) in enumerate(datasets):
        own = visits[owners == dataset].tolist()
        assert len(own) == schedule.mix.draws(length)[dataset]
        assert abs(len(own) - length * weight / sum(weights)) <= len(sizes) / 2
        passes = [own[at : at + size] for at in range(0, len(own), size)]
        assert all(len(set(each)) == len(each) for each in passes)
    assert schedule.has_repeats == (len(set(visits)) < length)


def test_a_mix_follows_from_the_seed_and_the_ratio_alone():
    def order(seed, weights, positions=range(80)):
        schedule = Schedule(30, 80, 4, seed, Mix([20, 10], weights))
        return [schedule.sample_at(at) for at in positions]

    first = order(0, [3, 1])
    assert first == order(0, [0.3, 0.1]) == order(0, [3, 1], range(79, -1, -1))[::-1]
    assert first != order(1, [3, 1])
    assert (np.reshape(first, (20, 4)) >= 20).sum(axis=1).tolist() == [1] * 20
    large = [index for index in first if index < 20]
    assert large[:20] != large[20:40]


def test_anchors_are_fresh_sorted_and_followed_by_a_supervised_token():
    sample = Sample(np.zeros(60, np.int32), np.arange(60) % 20 >= 10)
    allowed = [position for position in range(59) if 10 <= position % 20 < 19]
    schedule = Schedule(1, 9, 1, seed=0)
    first, second = (schedule.anchors_at(position, sample, 8).tolist() for position in (0, 1))
    assert first != second
    assert first == sorted(set(first) & set(allowed))
    assert len(first) == 8
    assert schedule.anchors_at(0, sample, 100).tolist() == allowed
