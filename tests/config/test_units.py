import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rolloutd.errors import ConfigError
from rolloutd.units import exact_duration, exact_size, format_duration, format_size, parse_duration, parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("512MB", 512_000_000),
        ("512 mb", 512_000_000),
        ("512 MiB", 512 << 20),
        ("512Mi", 512 << 20),
        ("512M", 512 << 20),
        ("1.5GiB", 3 << 29),
        ("1.001GB", 1_001_000_000),
        ("1e9", 10**9),
        ("1,048,576", 1 << 20),
        (4096, 4096),
    ],
)
def test_sizes_are_decimal_or_binary_as_their_unit_says(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1", "1,5GB", "1,500 MB", "5 parsecs", "nan", "1e999999999"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ConfigError, match="must be a size"):
        parse_size(text)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("90s", 90), ("5m", 300), ("1h30m", 5400), ("1 hour 30 min", 5400), ("250ms", 0.25), (0.5, 0.5)],
)
def test_durations_add_up_their_parts(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "1:30", "1h30", "-5s", "5 months", "inf", "1,5h"])
def test_what_is_no_clear_duration_is_refused(text):
    with pytest.raises(ConfigError, match="must be a duration"):
        parse_duration(text)


def test_sizes_are_shown_in_the_largest_unit_that_they_fill():
    shown = [format_size(n) for n in (0, 1023, 1024, (1 << 20) - 1, 512 << 20, 3 << 29)]
    assert shown == ["0 B", "1023 B", "1 KiB", "1 MiB", "512 MiB", "1.5 GiB"]


def test_durations_are_shown_rounded():
    shown = [format_duration(s) for s in (0, 0.25, 2.54, 59.99, 300, 5400, 90061)]
    assert shown == ["0s", "250ms", "2.5s", "1m", "5m", "1h30m", "1d1h1m1s"]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], database=None, deadline=None)
@given(st.integers(0, 2**60), st.floats(0.001, 3e8))
def test_exact_spellings_read_back_unchanged(size, seconds):
    assert parse_size(exact_size(size)) == size
    assert parse_duration(exact_duration(seconds)) == seconds
