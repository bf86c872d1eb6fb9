import pytest

from mlic_fast import read_labels
from tests.data.common import shown_flags


@pytest.fixture
def read(tmp_path):
    """``read(text, **options)`` saves a table and reads it; " / " stands for a line break.

    It also checks that the flags which the notes show give the same reading.
    """

    def call(text, name="labels.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.replace(" / ", "\n").encode())
        data = read_labels(path, **options)
        forced = read_labels(path, **options | shown_flags(data))
        assert forced.names == data.names and forced.targets.equal(data.targets)
        return data

    return call
