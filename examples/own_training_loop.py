"""The fused loss and a graph head, dropped into a training loop that you already have.

    python examples/own_training_loop.py

The network, the data and the loop are plain PyTorch. Three places, marked 1 to 3, use mlic_fast.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import mlic_fast as mf

LABELS = 6


class GraphHead(nn.Module):
    """Takes the place of ``nn.Linear(features, labels)``. Related labels share their weights."""

    def __init__(self, features: int, graph: mf.Graph, width: int = 64) -> None:
        super().__init__()
        self.adjacency = mf.nn.GraphBuffer(graph)  # moves and is saved with the module
        self.vectors = nn.Parameter(torch.randn(graph.num_nodes, width))  # or word vectors
        self.first = mf.nn.GraphConv(width, width)
        self.second = mf.nn.GraphConv(width, features)

    def forward(self, features: Tensor) -> Tensor:
        graph = self.adjacency.graph
        hidden = F.leaky_relu(self.first(self.vectors, graph), 0.2)
        return F.linear(features, self.second(hidden, graph))


def make_data(count: int) -> tuple[Tensor, Tensor]:
    """Noise with one coloured patch per label. An odd label mostly follows the one before it."""
    targets = torch.rand(count, LABELS) < 0.4
    targets[:, 1::2] = targets[:, ::2] ^ (torch.rand(count, LABELS // 2) < 0.2)
    colours = torch.cat([torch.eye(3), -torch.eye(3)])
    images = 0.3 * torch.randn(count, 3, 12, 4 * LABELS)
    for label, colour in enumerate(colours):
        images[targets[:, label], :, 4:8, 4 * label : 4 * label + 4] += colour[:, None, None]
    return images, targets.to(torch.int8)


def main() -> float:
    torch.manual_seed(0)
    images, targets = make_data(512)
    held_out_images, held_out_targets = make_data(256)
    targets[torch.rand(targets.shape) < 0.1] = mf.UNKNOWN  # not every label needs an answer

    # 1. The label graph, from the training labels.
    graph = mf.ops.reweight_adjacency(mf.ops.cooccurrence(targets))
    network = nn.Sequential(
        nn.Conv2d(3, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveMaxPool2d(1),
        nn.Flatten(),
        nn.BatchNorm1d(32),
        GraphHead(32, graph),  # 2. In place of nn.Linear(32, LABELS).
    )
    # 3. In place of nn.BCEWithLogitsLoss(). That takes the mean over the labels and this their sum,
    # so the loss grows by their number. With SGD, give reduction="mean" or lower the rate.
    criterion = mf.AsymmetricLoss()

    optimizer = torch.optim.AdamW(network.parameters(), lr=3e-3)
    for epoch in range(1, 7):
        network.train()
        for batch in torch.randperm(len(images)).split(32):
            loss = criterion(network(images[batch]), targets[batch])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        network.eval()
        with torch.no_grad():
            score = mf.metrics.evaluate(network(held_out_images), held_out_targets)["mAP"]
        print(f"epoch {epoch}: held-out mAP {score:.3f}")
    return score


if __name__ == "__main__":
    main()
