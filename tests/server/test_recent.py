import pytest

from rolloutd.server.observe import recent


@pytest.fixture
def clock(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(recent, "monotonic", lambda: now[0])
    return now


def test_a_rate_follows_the_last_ten_seconds(clock):
    rate = recent.Rate()
    for tenth in range(300):
        clock[0] += 0.1
        rate.add(10)
        if tenth in (40, 299):
            assert rate.per_second() == pytest.approx(100, rel=0.03)
    clock[0] += 11
    assert rate.per_second() == 0


def test_an_age_is_never_too_young_and_takes_few_marks(clock):
    ages = recent.Ages()
    for row in range(10_000):
        ages.note(row, published=0)
        clock[0] += 1
    assert (ages.of(0), ages.of(9990)) == (10_000, 10)
    assert all(ages.of(row) >= 10_000 - row for row in range(0, 10_000, 97))
    assert len(ages._marks) <= 128
    ages.note(10_000, published=10_000)
    assert ages.of(10_000) == 0
