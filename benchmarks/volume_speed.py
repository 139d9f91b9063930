"""The volume recipe's augmentation and training step against MONAI's and TorchIO's, in turns within one run.

Needs `pip install monai torchio`. Times are medians of CPU time on one thread.
"""

import statistics
import time
from dataclasses import replace

import monai
import numpy as np
import torch
import torchio
from monai import transforms
from scipy import ndimage

from data.volume.augment_settings import AugmentSettings
from data.volume.augmentation import Augmenter, Source
from funcs.volume.losses import LossSettings, label_terms, supervise
from models.volume.architecture import default_architecture
from models.volume.unet import UNet

WIDTHS = [8, 16, 32, 64]
CLASSES = 4


def phantom(side):
    """Folded sheets of three tissues in a ball: about as much boundary as a brain has."""
    field = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(side,) * 3), side / 24)
    inside = np.linalg.norm(np.indices(field.shape) - side / 2, axis=0) < 0.42 * side
    classes = torch.from_numpy((np.digitize(field, np.quantile(field, [0.2, 0.65])) + 1) * inside).to(torch.uint8)
    return (classes / 4 + 0.1 * torch.rand(classes.shape))[None], classes


def augmentations(side):
    """The same steps in each: an affine warp of image and labels, a smooth bias field, gamma and noise.

    Our non-linear warps are left out, since they are formulas where the others smooth a dense random field.
    """
    image, classes = phantom(side)
    warps = {"shift": 0.2, "rotation": 0.2, "scale": 0.25, "aspect": 0.25}
    settings = replace(AugmentSettings.none(), **warps, bias_field=1, gamma=1, noise=1)
    ours, source = Augmenter(settings, classes.shape, 0, torch.arange(CLASSES)), Source(image, classes, np.ones(3))
    rng = np.random.default_rng(0)
    by_monai = transforms.Compose([
        transforms.RandAffined(
            ["image", "label"], prob=1, rotate_range=[0.2] * 3, translate_range=[0.2 * side] * 3,
            scale_range=[0.25] * 3, mode=["bilinear", "nearest"], padding_mode="zeros",
        ),
        transforms.RandBiasFieldd("image", prob=1),
        transforms.RandAdjustContrastd("image", prob=1, gamma=(0.67, 1.5)),
        transforms.RandGaussianNoised("image", prob=1),
    ])  # fmt: skip
    by_torchio = torchio.Compose([
        torchio.RandomAffine(scales=0.25, degrees=11, translation=0.2 * side, default_pad_value=0),
        torchio.RandomBiasField(),
        torchio.RandomGamma(),
        torchio.RandomNoise(),
    ])  # fmt: skip
    subject = torchio.Subject(image=torchio.ScalarImage(tensor=image), label=torchio.LabelMap(tensor=classes[None]))
    return {
        "Stepkeel": lambda: ours(source, rng),
        "MONAI": lambda: by_monai({"image": image, "label": classes[None]}),
        "TorchIO": lambda: by_torchio(subject),
    }


def training_steps(side):
    """MONAI's DynUNet has our layers: two convolutions a level, instance norm, transposed convolutions up."""
    image, classes = phantom(side)
    images, targets = torch.stack([image] * 2), torch.stack([classes] * 2).long()
    ours, settings = UNet(default_architecture(WIDTHS, CLASSES), 1), LossSettings(pooled_dice=False)
    theirs = monai.networks.nets.DynUNet(3, 1, CLASSES, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=WIDTHS)
    their_loss = monai.losses.DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)

    def our_loss():
        return sum(supervise(ours.all_logits(images), targets, lambda *pair: label_terms(*pair, settings)).values())

    def stepper(model, loss):
        optimizer = torch.optim.AdamW(model.parameters())
        print(f"{type(model).__name__}: {sum(p.numel() for p in model.parameters()):,} parameters")
        return lambda: (optimizer.zero_grad(), loss().backward(), optimizer.step())

    return {
        "Stepkeel": stepper(ours, our_loss),
        "MONAI": stepper(theirs, lambda: their_loss(theirs(images), targets[:, None])),
    }


def race(title, contenders, rounds):
    seconds = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            started = time.process_time()
            run()
            seconds[name].append(time.process_time() - started)
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}
    results = (
        f"{name} {1000 * median:.1f} ms ({median / medians['Stepkeel']:.2f}x)" for name, median in medians.items()
    )
    print(f"{title}: {', '.join(results)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(f"MONAI {monai.__version__}, TorchIO {torchio.__version__}")
    for side in (48, 64):
        race(f"augmentation at {side}³", augmentations(side), rounds=11)
    race("training step, batch 2 at 48³", training_steps(48), rounds=5)
