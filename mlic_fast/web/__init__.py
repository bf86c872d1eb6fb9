"""The two servers: the page of ``review``, and the interface of ``serve``."""

import importlib.util

if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "python_multipart"))):
    raise ValueError('review and serve need a web framework: pip install "mlic-fast[web]"')
