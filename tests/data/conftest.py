import pytest

from mlic_fast import read_labels


@pytest.fixture
def read(tmp_path):
    """``read(text, **options)`` saves a table and reads it; " / " stands for a line break."""

    def call(text, name="labels.csv", **options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.replace(" / ", "\n").encode())
        return read_labels(path, **options)

    return call
