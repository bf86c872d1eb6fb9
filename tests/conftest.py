from tests.fixtures import cli, squares, trained_run  # noqa: F401
