from tests.web.common import learned  # noqa: F401
