"""The back ends, what each kernel is given, and the choice of a back end for a call."""

from mlic_fast.kernels.choice import BACKENDS, REFERENCE, backend_report, choose, use_backend

__all__ = ["BACKENDS", "REFERENCE", "backend_report", "choose", "use_backend"]
