"""What a table's label columns say."""

from dataclasses import dataclass

import numpy as np

from mlic_fast.data.names import Vocabulary
from mlic_fast.data.readers.table.columns import Column


@dataclass
class Reading:
    shape: str  # ends the sentence "Read as a table with the images in column 1 and ..."
    columns: list[Column]
    vocabulary: Vocabulary
    rows: np.ndarray  # with labels and marks, one triple per pair that the table speaks of
    labels: np.ndarray
    marks: np.ndarray
    notes: list[str]
    ordered: bool = False  # the table gives the labels an order
    unmarked: int = 0  # the target of any other pair
    unnamed: int = 0  # the target of any other label
