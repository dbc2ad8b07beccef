"""The fuzzers' harnesses, on the same few hundred inputs at each run."""

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.fuzz import feed, frames, pickles, spool

seeded = settings(derandomize=True, database=None, deadline=None, phases=[Phase.generate], max_examples=250)
# Hypothesis's own bytes are mostly zeros, which choose the plainest input.
inputs = st.randoms(use_true_random=True).map(lambda generator: generator.randbytes(400))


def test_the_plainest_input_reaches_the_end_of_each_harness():
    assert frames.run(b"")
    assert feed.run(b"")
    assert spool.run(b"") == 1
    assert pickles.run(b"")


@seeded
@given(inputs)
def test_a_frame_is_refused_or_read_back(data):
    frames.run(data)


@seeded
@given(inputs)
def test_a_message_of_the_feed_is_refused_or_read(data):
    feed.run(data)


@pytest.mark.slow
@seeded
@given(inputs)
def test_a_damaged_log_gives_its_intact_rows_and_no_others(data):
    spool.run(data)


@seeded
@given(inputs)
def test_a_pickle_is_refused_or_is_plain_data(data):
    pickles.run(data)
