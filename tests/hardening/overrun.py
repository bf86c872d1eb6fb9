"""Makes a kernel read past its input, which must end the process. Only test_sanitizers runs it."""

import torch

from mlic_fast.kernels import BACKENDS
from mlic_fast.kernels.contracts import ExpandForward


def test_a_row_that_is_one_element_short():
    call = ExpandForward(torch.zeros(2), rows=1, features=3, out=torch.empty(9))
    BACKENDS["cpu"].launch(call, torch.device("cpu"))
