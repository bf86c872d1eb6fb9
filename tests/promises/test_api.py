import json

import pytest

import mlic_fast as mf
from mlic_fast.training.recipe import SETTINGS
from tests.models.common import small_model
from tests.promises.arguments import SHARED, explained
from tests.promises.surface import (
    ATTRIBUTES,
    REFERENCE,
    RELEASED,
    breaks,
    is_record,
    meanings,
    public,
    reference,
    surface,
)


def test_what_was_released_still_works():
    assert breaks(json.loads(RELEASED.read_text()), surface()) == []


def test_the_attributes_that_the_pages_describe():
    model = small_model("ml_gcn")
    assert {*ATTRIBUTES[mf.models.Model], "name", "min_image_size"} <= set(dir(model))
    assert set(ATTRIBUTES[mf.Graph]) <= set(dir(model.label_graph))


def test_every_setting_is_explained():
    assert set(explained("Recipe", mf.training.Recipe)) == {*SETTINGS, "loss_options"}


def test_the_reference_page_is_current():
    assert REFERENCE.read_text("utf-8") == reference(), "run python -m tests.promises.surface"


@pytest.mark.parametrize(
    ("changed", "broken"),
    [
        (["x", "y=1", "*", "k=2", "new=0"], False),
        (["x", "y=1", "new=0", "k=2"], False),
        (["x=None", "y=1", "*", "k=2"], False),
        (["x", "y=1", "*", "k=2", "required"], True),
        (["x", "y=1", "*", "k=3"], True),
        (["x", "*", "y=1", "k=2"], True),
        (["x", "new=0", "y=1", "*", "k=2"], True),
        (["renamed", "y=1", "*", "k=2"], True),
        (["x", "y=1"], True),
        (None, True),
    ],
)
def test_what_counts_as_a_break(changed, broken):
    released = {"f": ["x", "y=1", "*", "k=2"]}
    assert breaks(released, {"f": changed}) == ["f"] * broken
    assert breaks(released, {}) == ["f"]


def test_every_argument_is_explained():
    seen, lacking = set(), []
    for name, value in public():
        if callable(value) and not is_record(value) and value not in seen:
            seen.add(value)
            own = meanings(name, value)
            lacking += [f"{name}({key})" for key in own if not own[key] and key not in SHARED]
    assert not lacking, "explain them in a docstring, or in arguments.toml"
