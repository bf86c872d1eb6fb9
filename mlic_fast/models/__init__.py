"""The paper models, one file each. Importing a file registers its model."""

from mlic_fast.models import dfa, linear, ml_gcn, ml_m_gat, mlcnn_if, sk_fusion  # noqa: F401
from mlic_fast.models.base import Model
from mlic_fast.models.ml_gcn_import import import_ml_gcn
from mlic_fast.models.registry import create_model, list_models, model_options, restore_model

__all__ = [
    "Model",
    "create_model",
    "import_ml_gcn",
    "list_models",
    "model_options",
    "restore_model",
]
