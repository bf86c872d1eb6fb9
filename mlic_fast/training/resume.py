"""Finding where a run stopped, and making sure that it is the same run."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from mlic_fast._json import plain
from mlic_fast._progress import Note
from mlic_fast.models import list_models, model_options
from mlic_fast.runs import folder as files
from mlic_fast.runs.checkpoints import newest_checkpoint
from mlic_fast.training.recipe import Choices, Recipe

_SPLITTING = {"seed", "val_fraction", "test_fraction"}


@dataclass
class Begun:
    """What an earlier command has left in ``folder``.

    Attributes:
        record: The newest whole checkpoint, or else the run's description.
        damaged: The checkpoints that are newer than that one.
    """

    folder: Path
    record: dict[str, Any]
    damaged: list[Path] = field(default_factory=list)

    @classmethod
    def find(cls, folder: Path) -> Self | None:
        has_model = (folder / files.DESCRIPTION).exists()
        description = files.read_description(folder) if has_model else None
        if description is not None and not description["summary"]["train_images"]:
            raise ValueError(f"{folder} was made from names: give it to --init, with a new --out")
        if description is not None and description["summary"]["finished"]:
            return cls(folder, description)
        checkpoint, damaged = newest_checkpoint(folder)
        record = checkpoint or description
        return None if record is None else cls(folder, record, damaged)

    @property
    def is_finished(self) -> bool:
        return "summary" in self.record and self.record["summary"]["finished"]

    def new_choices(self, choices: Choices) -> Choices:
        """Those that the run did not begin with. The others are in its stored recipe already."""
        then, base = self.record["choices"], self.record["choices"].get("base")
        if choices.name != "default" and choices.base and base and choices.base != base:
            self._refuse([f"the recipe was {base!r} and is now {choices.base!r}"])
        new = {k: v for k, v in choices.values.items() if k not in then or then[k] != plain(v)}
        return replace(choices, name=self.record["recipe"]["name"], values=new)

    def check_same(self, identity: Mapping[str, Any]) -> None:
        """Refuse a command that would train another run."""
        then, now = _settings(self.record), _settings(identity)
        changed = [key for key in then | now if then.get(key) != now.get(key)]
        changes = [f"{key} was {then.get(key)!r} and is now {now.get(key)!r}" for key in changed]
        if _SPLITTING.isdisjoint(changed):  # else the same data gives other sets
            then, now = self.record["digests"], identity["digests"]
            # A stored digest of None says only that there was such an input.
            others = [
                k for k in then | now if k not in now or then.get(k, "") not in (now[k], None)
            ]
            changes += [f"other data in the {key}" for key in others]
        if changes:
            self._refuse(changes)

    def _refuse(self, changes: list[str]) -> None:
        raise ValueError(
            f"--resume needs the data and settings that {self.folder} was started with: "
            + "; ".join(changes)
        )

    def drop_damaged(self, note: Note) -> None:
        """The next save would otherwise put a damaged checkpoint in the good one's place."""
        for path in self.damaged:
            note(f"{path} is damaged, so training goes on from the checkpoint before it.")
            path.unlink()


def _settings(record: Mapping[str, Any]) -> dict[str, Any]:
    """The recipe as one flat table. A setting or an option that it lacks had its default."""
    recipe = Recipe().as_dict() | record["recipe"]
    options = plain(model_options(recipe["model"])) if recipe["model"] in list_models() else {}
    own = {f"your own {name}": text for name, text in record.get("own", {}).items()}
    return options | recipe.pop("options") | recipe | own
