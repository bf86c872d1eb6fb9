"""What the ops ask of a back end."""

from abc import ABC, abstractmethod
from typing import TypedDict

import torch

from mlic_fast.graph import Graph
from mlic_fast.kernels.contracts import Call, Reweight
from mlic_fast.kernels.reweight_adjacency import reweight_in_steps


class Status(TypedDict):
    built: bool
    usable: bool
    detail: str


class Backend(ABC):
    @abstractmethod
    def status(self) -> Status:
        """Whether it can run on this machine, and how or why not."""

    @abstractmethod
    def refusal(self, device: torch.device) -> str | None:
        """Why it cannot run on ``device``, or None if it can."""

    @abstractmethod
    def launch(self, call: Call, device: torch.device) -> None:
        """Fill the call's outputs, on the current stream of ``device``."""

    def reweight(self, call: Reweight, device: torch.device) -> Graph:
        """The one op whose output cannot be allocated before it runs."""
        return reweight_in_steps(call, lambda step: self.launch(step, device))
