from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import runs
from support.data import opened

from cineloom.engine.data.order import SampleOrder, Slots
from cineloom.engine.data.shuffle import Dealer, Permutation
from cineloom.utils.config.schema import Data


def order_of(rows, frame_lens, batch_sizes, seed=0):
    data = {"frame_lens": frame_lens, "sample_fps": [8] * len(frame_lens), "resolution": (16, 16)}
    sizes = {str(frames): size for frames, size in batch_sizes.items()}
    return SampleOrder(range(rows), Slots(Data(**data, batch_sizes=sizes)), seed)


def rows_of(order, numbers):
    return [draw.row for g in numbers for draw in order.draws(g)]


@given(st.integers(1, 600), st.integers(0, 2**63))
def test_a_permutation_holds_each_row_once(size, seed):
    assert sorted(Permutation(size, seed)) == list(range(size))


@pytest.mark.parametrize("size", [3, 5, 17])
def test_every_row_is_as_likely_in_every_place(size):
    counts = Counter(pair for seed in range(100 * size) for pair in enumerate(Permutation(size, seed)))
    assert len(counts) == size * size
    assert all(60 < count < 140 for count in counts.values())


@given(st.lists(st.integers(1, 1000).map(lambda n: n / 10), min_size=1, max_size=5))
def test_the_dealer_keeps_every_taker_near_its_share_and_numbers_its_turns(weights):
    dealer, turns = Dealer(weights), [0] * len(weights)
    for position in range(200):
        taker, before = dealer[position]
        assert before == turns[taker]
        turns[taker] += 1
        for had, weight in zip(turns, weights, strict=True):
            assert abs(had - (position + 1) * weight / sum(weights)) < len(weights)


def test_the_dealer_is_exact_far_into_a_run():
    dealer = Dealer([0.1, 0.3])
    taker, before = max(dealer[4 * 10**17 + offset] for offset in range(4))
    assert (taker, Fraction(before - 2, 4 * 10**17)) == (1, Fraction(3, 4))


def test_a_pass_shows_each_row_once_and_the_next_has_another_order():
    rows = rows_of(order_of(50, [4], {4: 4}), range(25))  # one batch spans both passes
    assert sorted(rows[:50]) == sorted(rows[50:]) == list(range(50))
    assert rows[:50] != rows[50:]
    assert rows != rows_of(order_of(50, [4], {4: 4}, seed=1), range(25))


def test_one_rank_visits_every_slot_and_many_ranks_keep_theirs():
    order = order_of(20, [1, 4, 8], {1: 3, 4: 2, 8: 1})

    def shapes(rank, size):
        return {(d[0].pool.bucket.frames, len(d)) for d in map(order.draws, range(rank, 60, size))}

    assert shapes(0, 1) == shapes(1, 2) == {(1, 3), (4, 2), (8, 1)}
    assert [shapes(rank, 6) for rank in range(6)] == [{(1, 3)}, {(4, 2)}, {(8, 1)}] * 2


def test_slots_with_one_bucket_share_a_stream():
    shared = rows_of(order_of(24, [4, 1, 4], {1: 5, 4: 2}), [g for g in range(18) if g % 3 != 1])
    assert shared == rows_of(order_of(24, [4], {4: 2}), range(12))


def test_a_set_smaller_than_a_batch_repeats_evenly():
    assert Counter(rows_of(order_of(3, [1], {1: 8}), range(3))) == {0: 8, 1: 8, 2: 8}
    assert rows_of(order_of(1, [1], {1: 4}), [7]) == [0] * 4


def test_epochs_set_the_length_and_the_intervals(tmp_path, clips):
    runs.train(tmp_path, clips, "train.epochs=2.5", "checkpoint={every: epoch, keep: 0}", "log.every=epoch")
    # Batches of 3 and 2 take turns, so 12, 24 and 30 samples are reached at these steps.
    assert runs.saved_steps(tmp_path) == [line["step"] for line in runs.metrics(tmp_path)] == [5, 10, 12]


def test_repeats_count_in_training_and_its_epoch_and_not_in_validation(tmp_path):
    for folder, count in (("10_zxq robot", 12), ("1_robot", 12)):
        (tmp_path / "data" / folder).mkdir(parents=True)
        for number in range(count):
            (tmp_path / "data" / folder / f"{number}.jpg").touch()
    settings = "data={frame_lens: [1], sample_fps: [8], batch_sizes: 1, val_fraction: 0.3}"
    with opened(tmp_path, tmp_path / "data", settings) as (splits, batches):
        train, val = splits["train"], splits["val"]
        epoch = range(len(train) + train.repeated_draws())
        drawn = Counter(train.name(batches.order.draws(g)[0].row) for g in epoch)
        held = [val.name(row) for row in val.pools(val.slots[0])[0].rows]
    assert drawn == {name: 10 if "10_zxq" in name else 1 for name in map(train.name, range(len(train)))}
    assert len({*held, *drawn}) == len(held) + len(drawn) == 24 and any("10_zxq" in name for name in held)
