import numpy as np
import pytest

from lightning_memsize.units import GIB, MIB, Share, format_bytes, parse_budget, parse_size, round_up


@pytest.mark.parametrize(
    ("typed", "size"),
    [
        *((text, 20 * GIB) for text in ("20GiB", "20 gib", " 20\tGIB\n", "20G", "20Gi", "+20GiB", "20.GiB")),
        ("20\N{NO-BREAK SPACE}GiB", 20 * GIB),
        *((value, 20 * 10**9) for value in ("20GB", "20 gb", "2e10", "20_000_000_000", "20,000,000,000", 2e10)),
        ("20000000000 bytes", 20 * 10**9),
        (np.int64(20 * GIB), 20 * GIB),
        ("1.5GiB", 1536 * MIB),
        (".5 GiB", 512 * MIB),
        ("24,576 MiB", 24 * GIB),
        ("24576MiB", 24 * GIB),
        ("1TiB", 1024 * GIB),
        ("512 kB", 512_000),
        ("1B", 1),
        (4096, 4096),
    ],
)
def test_sizes_as_people_type_them(typed, size):
    assert parse_budget(typed) == parse_size(typed, "memory") == size
    assert type(parse_budget(typed)) is int


@pytest.mark.parametrize(("typed", "fraction"), [("90%", 0.9), (" 90 % ", 0.9), ("100%", 1), ("0.5%", 0.005)])
def test_shares(typed, fraction):
    assert parse_budget(typed) == Share(fraction)
    with pytest.raises(ValueError, match=r"memory=.*absolute"):
        parse_size(typed, "memory")


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        *((value, '"90%"') for value in (0.9, "0.9")),
        *((value, '"24GiB"') for value in (24, 24.0, "24")),
        ("24576", '"24576MiB"'),
        *((text, "comma") for text in ("1,5GiB", "1,500 GB", "12,34,567 B", "90,5%")),
        *((value, "above zero") for value in (0, -5, "0GiB", "0%", float("nan"), float("inf"), "1e999GB")),
        *((text, "not a size") for text in ("", "GiB", "-1GiB", "20 gigs", "20GiB free", "1.2.3GB", "nan")),
        ("101%", "whole device"),
        ("0.1B", "one byte"),
    ],
)
def test_a_refusal_names_the_argument_and_the_cause(typed, cause):
    with pytest.raises(ValueError, match=f"^budget=.*{cause}"):
        parse_budget(typed)


@pytest.mark.parametrize("value", [True, None, b"20GiB", [20]])
def test_other_types_are_refused(value):
    with pytest.raises(TypeError, match="20GiB"):
        parse_budget(value)


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (0, "0 B"),
        (1023, "1023 B"),
        (1024, "1.00 KiB"),
        (9.996 * MIB, "10.0 MiB"),
        (99.96 * MIB, "100 MiB"),
        (27.14 * GIB, "27.1 GiB"),
        (-1.5 * GIB, "-1.50 GiB"),
        (2048 * GIB, "2.00 TiB"),
    ],
)
def test_format(size, text):
    assert format_bytes(size) == text


def test_round_up():
    assert [round_up(value, 512) for value in (0, 1, 512, 513)] == [0, 512, 512, 1024]
