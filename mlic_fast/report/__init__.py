"""The HTML report and its figures. The functions of ``analysis`` are named here too."""

from mlic_fast.analysis import PairedTest, compare_runs, paired_t_test, similar_images
from mlic_fast.report.heat_maps import heat_map
from mlic_fast.report.page import write_report
from mlic_fast.report.tsne import classifier_tsne

__all__ = [
    "PairedTest",
    "classifier_tsne",
    "compare_runs",
    "heat_map",
    "paired_t_test",
    "similar_images",
    "write_report",
]
