import mlic_fast as mf
from mlic_fast.training import load_recipe, train

SMALL = {"backbone": "test_resnet", "pretrained": False, "image_size": 32, "epochs": 2}


def small_run(labels, folder, **settings):
    """The folder of a short run behind a frozen, untrained backbone."""
    recipe = load_recipe(**{"model": "linear", "freeze_backbone": True, **SMALL, **settings})
    return train(mf.read_labels(labels), folder, recipe).folder
