from bench.core.errors import MAX_DESCRIPTION, describe


def test_a_description_shows_when_it_is_cut():
    fits = "x" * (MAX_DESCRIPTION - len("ValueError: "))
    assert describe(ValueError(fits)) == f"ValueError: {fits}"
    assert describe(ValueError(f"{fits}y")) == f"ValueError: {fits[:-3]}..."
