"""The baseline for `segmentation/frozen`: a linear classifier of the same frozen backbone's features, alone.

`--root` holds train/, val/ and test/, each with images/ and masks/ of class numbers, as CamVid's. The backbone sees
each photo whole. Validation picks the penalty and the class balance. About 4 CPU-minutes.
"""

import argparse
from itertools import product
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image

from data.formats.images import read_rgb
from data.image.pictures import as_array
from funcs.confusion import confusion_matrix, iou_summary
from funcs.image.pretrained import describe_backbone, load_backbone

BACKBONE, PATCH, IGNORED = "facebook/dinov2-small", 14, 255


@torch.no_grad()
def read_split(folder, backbone):
    """(N, h, w, width) features and (N, H, W) masks, for photos of one size."""
    features, masks = [], []
    for path in sorted((folder / "images").iterdir()):
        photo = read_rgb(path)
        whole_patches = photo.resize([round(side / PATCH) * PATCH for side in photo.size])
        features.append(backbone.feature_map(torch.from_numpy(as_array([whole_patches]))[None])[0].permute(1, 2, 0))
        masks.append(torch.from_numpy(np.array(Image.open(folder / "masks" / f"{path.stem}.png"))))
    return torch.stack(features), torch.stack(masks)


def fit(features, shares, penalty, balance):
    """Logistic regression of (patches, width) features on each patch's (patches, classes) shares of pixels."""
    weighted = shares * shares.sum(0) ** -balance
    layer = torch.nn.Linear(features.shape[1], shares.shape[1])
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=100, line_search_fn="strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = -(weighted * layer(features).log_softmax(1)).sum() / weighted.sum()
        loss = loss + penalty * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    return layer


@torch.no_grad()
def miou(layer, features, masks):
    counts = 0
    for patches, mask in zip(features, masks, strict=True):
        logits = F.interpolate(layer(patches).permute(2, 0, 1)[None], mask.shape, mode="bilinear")[0]
        counts += confusion_matrix(mask, logits.max(0).indices, layer.out_features)
    return iou_summary(counts.numpy(), [*map(str, range(layer.out_features))])["miou"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", type=Path, required=True)
    root = parser.parse_args().root
    torch.manual_seed(0)
    backbone = load_backbone(BACKBONE, describe_backbone(BACKBONE), 224)
    (features, masks), val, test = (read_split(root / split, backbone) for split in ("train", "val", "test"))
    classes = range(int(masks[masks != IGNORED].max()) + 1)
    shares = torch.stack([F.adaptive_avg_pool2d((masks == c).float(), features.shape[1:3]) for c in classes], -1)
    scores = {}
    for penalty, balance in product((1e-2, 1e-3, 1e-4), (0, 0.3, 0.6)):
        layer = fit(features.flatten(0, 2), shares.flatten(0, 2), penalty, balance)
        scores[layer] = miou(layer, *val)
        print(f"Penalty {penalty:g}, balance {balance:g}: validation mIoU {scores[layer]:.3f}", flush=True)
    print(f"Test mIoU of the best: {miou(max(scores, key=scores.get), *test):.3f}")


if __name__ == "__main__":
    main()
