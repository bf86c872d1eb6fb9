"""What is learned from a run's scores: thresholds, faulty labels, comparison and retrieval."""

from mlic_fast.analysis.auditing import audit, write_audit_table
from mlic_fast.analysis.comparison import PairedTest, compare_runs, paired_t_test
from mlic_fast.analysis.decisions import (
    calibrate,
    reset_calibration,
    reset_thresholds,
    set_thresholds,
)
from mlic_fast.analysis.held_out import HeldOut, held_out_scores
from mlic_fast.analysis.retrieval import similar_images
from mlic_fast.analysis.suggestions import suggest

__all__ = [
    "HeldOut",
    "PairedTest",
    "audit",
    "calibrate",
    "compare_runs",
    "held_out_scores",
    "paired_t_test",
    "reset_calibration",
    "reset_thresholds",
    "set_thresholds",
    "similar_images",
    "suggest",
    "write_audit_table",
]
