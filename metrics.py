"""How far apart two sets of feature vectors are: the formulas behind fid.py."""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from runtime import require, total

NEIGHBOUR, SPLITS, CHUNK = 3, 10, 1024


class Moments:
    """A streaming mean and covariance, in float64 on the CPU."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self.sum = torch.zeros(width, dtype=torch.float64)
        self.products = torch.zeros(width, width, dtype=torch.float64)

    def add(self, features: Tensor) -> "Moments":
        features = features.cpu().double()
        self.count += len(features)
        self.sum += features.sum(dim=0)
        self.products.addmm_(features.T, features)
        return self

    def result(self) -> tuple[Tensor, Tensor]:
        """Over all processes."""
        count = total(torch.tensor(self.count)).item()
        mean = total(self.sum.clone()) / count
        return mean, (total(self.products.clone()) - count * torch.outer(mean, mean)) / (count - 1)


def frechet(mean1: Tensor, covariance1: Tensor, mean2: Tensor, covariance2: Tensor) -> float:
    """The squared distance between two Gaussians. Real and finite even if a covariance is singular."""

    def root(covariance: Tensor) -> Tensor:
        values, vectors = scipy.linalg.eigh(covariance.double().numpy())  # torch's fails on many dead features
        return torch.from_numpy(vectors * np.sqrt(values.clip(0)))

    # These singular values are the square roots of the eigenvalues of covariance1 @ covariance2.
    overlap = torch.linalg.svdvals(root(covariance1).T @ root(covariance2)).sum()
    distance = (mean1.double() - mean2).square().sum() + covariance1.trace() + covariance2.trace() - 2 * overlap
    return max(distance.item(), 0.0)


def inception_score(logits: Tensor) -> float:
    """Shuffled first, with torch-fidelity's seed: a split that holds few classes would score low."""
    count = len(logits)
    require(count >= SPLITS, f"the Inception score needs at least {SPLITS} images, not {count}")
    order, scores = torch.from_numpy(np.random.RandomState(2020).permutation(count)), []
    for part in order.tensor_split([split * count // SPLITS for split in range(1, SPLITS)]):
        p = logits[part].double().softmax(dim=1)
        scores.append((torch.special.entr(p.mean(dim=0)).sum() - torch.special.entr(p).sum(dim=1).mean()).exp())
    return torch.stack(scores).mean().item()


def precision_recall(generated: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of each set inside the other's balls, each reaching to its centre's third neighbour."""
    fewest = min(len(generated), len(real))
    require(fewest > NEIGHBOUR, f"precision and recall need at least {NEIGHBOUR + 1} images a side, not {fewest}")
    centre = real.mean(dim=0)  # distances come from dot products, which lose digits far from the origin

    def coverage(points: Tensor, centres: Tensor) -> float:
        lengths = centres.square().sum(dim=1)
        buffer = centres.new_empty(CHUNK, len(centres))  # a new one for each chunk would fragment the heap

        def squared_distances(chunk: Tensor) -> Tensor:
            partial = torch.addmm(lengths, chunk, centres.T, alpha=-2, out=buffer[: len(chunk)])
            return partial.add_(chunk.square().sum(dim=1, keepdim=True))

        # A centre's nearest point is itself. The slack keeps exact ties inside, as they are without rounding.
        radii = [squared_distances(c).topk(NEIGHBOUR + 1, largest=False).values[:, -1] for c in centres.split(CHUNK)]
        reach = torch.cat(radii) + 1e-6 * lengths
        inside = [(squared_distances(c).sub_(reach).amin(dim=1) <= 0).sum().item() for c in points.split(CHUNK)]
        return sum(inside) / len(points)

    generated, real = generated - centre, real - centre
    return coverage(generated, real), coverage(real, generated)
