"""From people's keypoints to their bodies: the lifter's pose, with unseen limbs at rest, fitted to the keypoints."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

import engines
from models.mesh.fit import Fitter, Placed
from models.mesh.keypoints import HIPS, Keypoints, to_rays
from models.mesh.lifter import Lifter, LifterSizes
from models.mesh.rest_pose import rested, unseen_bones

LIFTER_FILE = Path(__file__).with_name("lifter.safetensors")
LEVEL_DOWN = torch.tensor([0.0, 1, 0])  # one picture does not say how its camera was tilted


def load_lifter(source: str | None) -> Lifter:
    if source is None:
        with torch.random.fork_rng(devices=[]):  # the weights that are drawn here are replaced
            lifter = Lifter(LifterSizes())
        lifter.load_state_dict(load_file(LIFTER_FILE))
        return lifter
    if not isinstance(trained := engines.load(source, device="cpu").model, Lifter):
        raise engines.UserError(f"task.lifter: {source} is not a run of mesh/lifter. Name one, or leave the key unset.")
    return trained


@torch.no_grad()
def lift_and_fit(
    lifter: Lifter, fitter: Fitter, people: Sequence[Keypoints], intrinsics: np.ndarray, shapes: Tensor | None = None
) -> Placed:
    """On the CPU, wherever the lifter is. Without `shapes`, each body's is fitted too."""
    if not people:
        return Placed.join([])
    rays = to_rays(np.array([seen.pixels for seen in people]), intrinsics)
    columns = (rays, [seen.confidences for seen in people], [seen.depths_or_flat for seen in people])
    inputs = [torch.tensor(np.array(column), dtype=torch.float32) for column in columns]
    device = next(lifter.parameters()).device
    with torch.autocast(device.type, enabled=False), torch.autocast("cpu", enabled=False):
        rotations = lifter(*(tensor.to(device) for tensor in inputs)).cpu()
        placed = fitter(rotations, inputs[0], inputs[1], shapes)
        # Someone who is seen to dive or tumble has no likeliest pose. Without hips, nothing says that they do.
        stands = np.array([seen.is_upright or not seen.confidences[HIPS].all() for seen in people])
        unseen = torch.from_numpy(unseen_bones(inputs[1].numpy()) & stands[:, None, None]).float()
        placed.rotations = rested(fitter.body, placed.rotations, unseen, LEVEL_DOWN.expand(len(people), 3))
    return placed
