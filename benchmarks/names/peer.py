"""The peer: the same scores from a plain ``transformers`` script. It does not import mlic_fast."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a SigLIP's name on the Hub, or its folder")
    parser.add_argument("head", type=Path, help="the weights and biases that the names gave")
    parser.add_argument("out", type=Path)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--batch-size", type=int, default=8)
    given = parser.parse_args()

    tower = transformers.SiglipVisionModel.from_pretrained(given.model).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(given.model)
    pool = next(m for m in tower.modules() if hasattr(m, "probe"))
    weight, bias, _ = torch.load(given.head)

    def logits(paths: list[Path]) -> Tensor:
        pictures = [Image.open(path).convert("RGB") for path in paths]
        out = tower(**processor(pictures, return_tensors="pt"))
        side = round(out.last_hidden_state.shape[1] ** 0.5)
        means = F.avg_pool2d(out.last_hidden_state.mT.unflatten(2, (side, side)), 2).flatten(2).mT
        windows = pool(means.flatten(0, 1)[:, None]).view_as(means).float()
        cells = F.normalize(windows, dim=2) + 0.5 * F.normalize(out.pooler_output.float())[:, None]
        with torch.autocast("cpu", enabled=False):
            return F.linear(cells, weight, bias).amax(1)

    size, native = given.batch_size, bool(torch.cpu.get_capabilities().get("avx512_bf16"))
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16, enabled=native):
        parts = [logits(given.images[at : at + size]) for at in range(0, len(given.images), size)]
    torch.save(torch.cat(parts), given.out)


if __name__ == "__main__":
    main()
