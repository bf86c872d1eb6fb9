"""Writing a run folder so that a kill or a full disk, at any moment, costs no saved state."""

import contextlib
import importlib.util
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import filelock
import safetensors.torch
import torch
from torch import Tensor

from mlic_fast import __version__
from mlic_fast._files import PARTIAL, remove_partial, staged
from mlic_fast._json import to_json
from mlic_fast._system import remove_lock
from mlic_fast.runs import folder as files
from mlic_fast.runs.evaluation import Evaluation, Inputs, write_evaluation

_LOCK = ".lock"
_HEADER = {"format_version": files.FORMAT_VERSION, "mlic_fast_version": __version__}


class RunWriter:
    """Locks ``folder`` against any other process, from ``open`` to the end of its context.

    If no model or checkpoint was saved by then, the folders and files that it made are removed.
    """

    def __init__(self, folder: Path, *, resume: bool = False, tensorboard: bool = False) -> None:
        self.folder = folder
        self._resume, self._tensorboard = resume, tensorboard
        self._board: Any = None
        self._release = contextlib.ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._release.close()

    def open(self) -> None:
        if self._tensorboard and not importlib.util.find_spec("tensorboard"):
            raise ValueError("--tensorboard needs the tensorboard package: pip install tensorboard")
        if not (self.folder / _LOCK).exists():  # with a lock file, the check waits for the lock
            self._refuse_taken(killed=False)
        for new in reversed([p for p in (self.folder, *self.folder.parents) if not p.exists()]):
            self._release.callback(_remove_if_empty, new)
        self.folder.mkdir(parents=True, exist_ok=True)

        # A lock that is only a file would outlive a killed run, and keep it from being resumed.
        lock = filelock.FileLock(self.folder / _LOCK, blocking=False, fallback_to_soft=False)
        try:
            self._release.enter_context(lock)
        except filelock.Timeout:
            raise ValueError(f"another train is running in {self.folder}") from None
        except OSError:  # a file system without locks, as clusters often have
            (self.folder / _LOCK).touch()
        self._refuse_taken(killed=True)
        self._release.callback(remove_lock, self.folder / _LOCK)
        remove_partial(self.folder)

    def save_model(
        self,
        description: Mapping[str, Any],
        state_dict: Mapping[str, Tensor],
        evaluation: Evaluation | None,
        features: Inputs | None = None,
        others: Mapping[str, bytes] | None = None,
    ) -> None:
        """Write what ``load`` opens, over this run's previous model.

        ``features`` are the evaluation's inputs, in a run that has no images. ``others`` are
        further files, by name.
        """
        # The description moves last, as its name sorts last, so it never lacks its weights.
        with self._staging(files.WEIGHTS) as staging:
            _write_weights(state_dict, staging / files.WEIGHTS)
            for name, content in (others or {}).items():
                (staging / name).write_bytes(content)
            if evaluation is not None:
                write_evaluation(staging, evaluation, features)
            text = to_json({**_HEADER, **description}, indent=2) + "\n"
            (staging / files.DESCRIPTION).write_bytes(text.encode())

    def save_checkpoint(self, checkpoint: Mapping[str, Any]) -> None:
        """Write what ``--resume`` needs. The one before it stays, in case this one is damaged."""
        content = io.BytesIO()
        torch.save({**_HEADER, **checkpoint}, content)
        newest, previous = files.CHECKPOINTS

        def keep_previous() -> None:
            if (self.folder / newest).exists():
                (self.folder / newest).replace(self.folder / previous)

        with self._staging(newest, keep_previous) as staging:
            (staging / newest).write_bytes(content.getbuffer())

    def drop_checkpoints(self) -> None:
        for name in files.CHECKPOINTS:
            (self.folder / name).unlink(missing_ok=True)

    def restart_history(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Make these the logged epochs. Any later ones will be trained, and logged, again."""
        self._release.callback(self._drop_history_unless_saved)
        with self._staging(files.HISTORY) as staging:
            lines = "".join(to_json(record) + "\n" for record in records)
            (staging / files.HISTORY).write_bytes(lines.encode())
        for record in records:
            self._chart(record)

    def log(self, record: Mapping[str, Any]) -> None:
        """Add an epoch to the history."""
        with self._naming(files.HISTORY), (self.folder / files.HISTORY).open("ab") as file:
            file.write(f"{to_json(record)}\n".encode())
        self._chart(record)

    def _chart(self, record: Mapping[str, Any]) -> None:
        if not self._tensorboard:
            return
        with self._naming(files.TENSORBOARD):
            if self._board is None:
                from torch.utils.tensorboard import SummaryWriter

                board = SummaryWriter(self.folder / files.TENSORBOARD, purge_step=0)
                self._board = self._release.enter_context(board)
            for name, value in record.items():
                if name != "epoch" and isinstance(value, int | float):
                    self._board.add_scalar(name, value, record["epoch"])
            self._board.flush()

    def _refuse_taken(self, *, killed: bool) -> None:
        if self.folder.is_dir():
            names = {path.name for path in self.folder.iterdir() if path.suffix != PARTIAL}
            is_run = self._holds_a_run()
            if names <= {_LOCK} or (self._resume and (is_run or killed)):
                return
            if is_run or killed:
                raise ValueError(
                    f"{self.folder} already holds a run, which is never overwritten: "
                    "name a new folder, or go on with --resume"
                )
        if self.folder.exists():
            raise ValueError(
                f"{self.folder} already exists, and is never overwritten: name a new folder"
            )

    def _holds_a_run(self) -> bool:
        return any((self.folder / n).exists() for n in (files.DESCRIPTION, *files.CHECKPOINTS))

    def _drop_history_unless_saved(self) -> None:
        if not self._holds_a_run():
            (self.folder / files.HISTORY).unlink(missing_ok=True)

    @contextlib.contextmanager
    def _staging(
        self, name: str, before_move: Callable[[], object] = lambda: None
    ) -> Iterator[Path]:
        with self._naming(name), staged(self.folder, before_move=before_move) as staging:
            yield staging

    @contextlib.contextmanager
    def _naming(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write {self.folder / name}: {error.strerror or error}. What was saved "
                "before is intact, and the same command with --resume goes on from there"
            ) from error


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()


def _write_weights(tensors: Mapping[str, Tensor], file: Path) -> None:
    """Straight from the model's memory, as a copy would be the peak of a whole run's."""
    # safetensors takes neither channels-last tensors nor ones that share memory.
    plain = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    users = Counter(tensor.untyped_storage().data_ptr() for tensor in plain.values())
    for name, tensor in plain.items():
        if users[tensor.untyped_storage().data_ptr()] > 1:
            plain[name] = tensor.clone()
    file.touch()
    mode = file.stat().st_mode  # safetensors makes a file that only its owner can read
    try:
        safetensors.torch.save_file(plain, file)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error
    file.chmod(mode)
