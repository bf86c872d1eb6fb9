"""The optimisation of one model, a step at a time."""

import contextlib
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from mlic_fast._progress import Track, untracked
from mlic_fast._torch import BatchNorm
from mlic_fast.inference.hardware import device_of, half_precision, seed_device, send
from mlic_fast.inference.processes import ALONE, Processes
from mlic_fast.models import Model
from mlic_fast.models.backbones import evaluating
from mlic_fast.nn import AsymmetricLoss
from mlic_fast.training.averaging import Average
from mlic_fast.training.batches import Batch, Batches
from mlic_fast.training.capture import Captured, is_known
from mlic_fast.training.feeding import agreed_steps, make_loader
from mlic_fast.training.objective import make_loss
from mlic_fast.training.optimization import make_optimizer, make_schedule
from mlic_fast.training.recipe import Recipe
from mlic_fast.training.sampling import Steps
from mlic_fast.training.stages import early_layers

_CHECK_EVERY = 20  # steps between looks at the loss, each of which waits for the device


class Diverged(ValueError):
    """The loss or the weights are no longer finite."""


class Trainer:
    """Holds all that changes in training: weights, optimiser, schedule, average and step.

    Args:
        model: On its device.
        batches: From ``Phase.batches``. With a frozen backbone, only the head learns.
        recipe: The settings, with the final number of epochs.
        workers: Processes that load images.
        processes: Those that share each batch.
        loss: From ``make_loss``. By default it is the recipe's.
        compile: Pass the network through ``torch.compile``.
        cuda_graphs: Replay the forward and backward passes from CUDA graphs, where that is safe.

    Attributes:
        epoch: The epoch under way, counted from 1.
        step: How many of its steps are done.
        between_steps: False if a step was cut short, which leaves no state worth saving.
        meeting: Whether the processes may wait for one another after the latest step.
    """

    def __init__(
        self,
        model: Model,
        batches: Batches,
        recipe: Recipe,
        workers: int = 0,
        processes: Processes = ALONE,
        *,
        loss: nn.Module | None = None,
        compile: bool = False,
        cuda_graphs: bool = True,
    ) -> None:
        frozen = recipe.freeze_backbone
        self.batches, self.recipe, self._processes = batches, recipe, processes
        self._part: nn.Module = model.head if frozen else model
        self._prefix = "head." if frozen else ""
        self._device = device_of(model)
        self._early = early_layers(model.backbone, recipe.tune_stages)
        for layer in self._early:
            for parameter in layer.parameters(recurse=False):
                parameter.requires_grad_(False)
        # An attention mask holds -inf from the start, which is no sign of divergence.
        buffers = self._part.named_buffers(self._prefix.rstrip("."), remove_duplicate=False)
        self._began_finite = {name: buffer.sum().isfinite() for name, buffer in buffers}
        self._steps = Steps(batches.data, recipe, processes)
        self._loader = make_loader(batches, self._steps, 0 if frozen else workers, self._device)
        self._finish = batches.finisher(self._device)

        self.epoch, self.step, self.between_steps, self.meeting = 1, 0, True, True
        self._unchecked = 0
        self._loss_sum, self._rate = torch.zeros((), device=self._device), 0.0
        loss = make_loss(recipe, batches.data.counts) if loss is None else loss
        self.loss = loss.to(self._device)
        optimizer = make_optimizer(recipe, self._part, model.backbone)
        self._schedule = make_schedule(recipe, optimizer, self._steps.per_epoch)
        self._average = Average(self._part, recipe.ema) if recipe.ema else None
        half = half_precision(self._device) if recipe.mixed_precision else None
        self._autocast: Any = contextlib.nullcontext
        if half is not None:
            self._autocast = partial(torch.autocast, self._device.type, half)
        self._optimizer, self._scaler = optimizer, _loss_scaler(self._device, half)
        self._shared = None if processes.count == 1 else _shared(self._part, recipe)
        self._network: Any = self._part if self._shared is None else self._shared
        if compile:
            self._network = torch.compile(self._network)
        # A graph holds a whole step's passes, of one process, with no loss scaler to consult.
        whole = processes.count == recipe.accumulate == 1 and not self._scaler.is_enabled()
        known = (
            isinstance(self.loss, AsymmetricLoss) and is_known(self.loss) and is_known(self._part)
        )
        wanted = cuda_graphs and not compile and self._device.type == "cuda"
        self.captured = Captured(self._part.parameters()) if wanted and whole and known else None

    def remaining_steps(self, track: Track = untracked) -> Iterator[None]:
        """Take the steps that this epoch still lacks, and yield after each."""
        steps = self._steps
        steps.epoch, steps.first = self.epoch, self.step
        self._set_training_mode()
        title = f"Epoch {self.epoch}/{self.recipe.epochs}"
        loaded = track(self._loader, title, len(steps))
        for batches, meeting in agreed_steps(loaded, self._processes, self._check_loss):
            self.between_steps = False
            with _tuned_convolutions():
                self._take_step(batches)
            self._schedule.step()
            self.step, self._unchecked = self.step + 1, self._unchecked + 1
            self.between_steps, self.meeting = True, meeting
            yield

    def try_step(self, batches: list[Batch]) -> None:
        """Take one step outside any epoch and schedule, and wait for the device to finish it."""
        self._set_training_mode()
        self._take_step(batches)
        self._loss_sum.item()

    def end_epoch(self) -> dict[str, Any]:
        """Move on to the next epoch, and return this one's number, mean loss and last rate."""
        loss = self._total_loss() / self._steps.per_epoch
        record = {"epoch": self.epoch, "loss": loss, "lr": self._rate}
        self.epoch, self.step = self.epoch + 1, 0
        self._loss_sum.zero_()
        return record

    @property
    def kinds(self) -> tuple[str, ...]:
        """The sets of weights that ``weights`` offers."""
        return ("raw",) if self._average is None else ("raw", "ema")

    @contextlib.contextmanager
    def weights(self, kind: str) -> Iterator[dict[str, Tensor]]:
        """Put these weights in the model, and give their `state`."""
        if self._processes.count > 1:  # all must score with the main process's batch statistics
            for buffer in self._part.buffers():
                dist.broadcast(buffer, 0)
        average = None if kind == "raw" else self._average
        with contextlib.nullcontext() if average is None else average.in_place_of_source():
            yield self.state()

    def state(self) -> dict[str, Tensor]:
        """A CPU copy of all that training changes, under the model's own names."""
        state = self._part.state_dict(prefix=self._prefix)
        return {name: tensor.to("cpu", copy=True) for name, tensor in state.items()}

    def check_finite(self, *tensors: Tensor) -> None:
        if not all(tensor.sum().isfinite() for tensor in tensors):
            raise Diverged(
                f"training diverged in epoch {self.epoch}: its numbers are no longer finite. "
                f"Try a learning rate (lr) below {self.recipe.lr:g}"
            )

    def check_weights(self, state: Mapping[str, Tensor]) -> None:
        """``state`` is named as ``weights`` names it."""
        self.check_finite(*(t for name, t in state.items() if self._began_finite.get(name, True)))

    def state_dict(self) -> dict[str, Any]:
        """All that ``load_state_dict`` needs to go on exactly. Every process must call it."""
        with self._processes.together():
            self.check_finite(self._loss_sum)
            self.check_weights(self._part.state_dict(prefix=self._prefix))
        position = {"epoch": self.epoch, "step": self.step}
        parts = {name: part.state_dict() for name, part in self._stateful().items()}
        return position | parts | {"loss_sum": self._total_loss(), "rate": self._rate}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.step, self._rate = state["epoch"], state["step"], state["rate"]
        self._loss_sum.fill_(state["loss_sum"] if self._processes.is_main else 0.0)
        for name, part in self._stateful().items():
            if name in state:  # only float16 has a scaler, and the hardware may have changed
                part.load_state_dict(state[name])

    def _stateful(self) -> dict[str, Any]:
        parts = {
            "weights": self._part,
            "optimizer": self._optimizer,
            "schedule": self._schedule,
            "average": self._average,
            "loss": self.loss if self.loss.state_dict() else None,
            "scaler": self._scaler if self._scaler.is_enabled() else None,
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _total_loss(self) -> float:
        return sum(self._processes.gather(self._loss_sum.item()))

    def _check_loss(self) -> None:
        if self._unchecked >= _CHECK_EVERY or self.step == self._steps.per_epoch:
            self._unchecked = 0
            self.check_finite(self._loss_sum)

    def _take_step(self, batches: list[Batch]) -> None:
        for batch in batches:
            seed_device(self._device, batch.draw.seeds[0] + 1)  # for dropout
            tensors = [send(tensor, self._device) for tensor in (batch.targets, *batch.inputs)]
            if self.captured is not None:
                self.captured(self._passes, *tensors)
                continue
            waiting = None if batch is batches[-1] else self._shared
            with contextlib.nullcontext() if waiting is None else waiting.no_sync():
                self._passes(*tensors, weight=batch.draw.weight)
        if self.recipe.clip_norm:
            self._scaler.unscale_(self._optimizer)
            nn.utils.clip_grad_norm_(self._part.parameters(), self.recipe.clip_norm)
        self._rate = self._optimizer.param_groups[0]["lr"]
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        if self._average is not None:
            self._average.update()

    def _passes(self, targets: Tensor, *inputs: Tensor, weight: float = 1.0) -> None:
        """Forward and backward, for a batch that is this ``weight`` of the step's images."""
        batch = self._finish(*inputs)
        with self._autocast():
            logits = self._forward(batch)
        wide = torch.promote_types(logits.dtype, torch.float32)
        loss = self.loss(logits.to(wide), targets) * weight
        self._scaler.scale(loss * self._processes.count).backward()  # DDP takes the mean
        self._loss_sum += loss.detach()

    def _forward(self, inputs: Tensor) -> Tensor:
        if len(inputs) > 1:
            return self._network(inputs)
        # One image has no batch statistics, so batch norm uses those that it has gathered.
        for layer in self._part.modules():
            if isinstance(layer, BatchNorm):
                layer.eval()
        logits = self._network(inputs)
        self._set_training_mode()
        return logits

    def _set_training_mode(self) -> None:
        self._network.train()
        for layer in self._early:  # a stage that is not tuned keeps its batch statistics too
            layer.training = False


@contextlib.contextmanager
def _tuned_convolutions() -> Iterator[None]:
    """A run has only one or two shapes of batch, so it pays to let cuDNN time its algorithms."""
    cudnn = torch.backends.cudnn
    before = cudnn.benchmark
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = before or not repeatable
    try:
        yield
    finally:
        cudnn.benchmark = before


def _loss_scaler(device: torch.device, half: torch.dtype | None) -> torch.amp.GradScaler:
    return torch.amp.GradScaler(device.type, enabled=half == torch.float16)


def _shared(part: nn.Module, recipe: Recipe) -> DistributedDataParallel:
    """``part``, with its gradients averaged over the processes."""
    searching = False
    if recipe.image_size is not None and not recipe.freeze_backbone:
        # A head that reads an early stage leaves the later ones without a gradient.
        learned = [weight for weight in part.parameters() if weight.requires_grad]
        blank = torch.zeros(1, 3, recipe.image_size, recipe.image_size, device=device_of(part))
        with evaluating(part), torch.enable_grad():
            gradients = torch.autograd.grad(part(blank).sum(), learned, allow_unused=True)
        searching = any(gradient is None for gradient in gradients)
    return DistributedDataParallel(part, find_unused_parameters=searching)
