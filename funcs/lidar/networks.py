"""Each network that the settings can name: how it is built, and the form in which it takes a scan."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from data.lidar.batches import Batch, collate, cylinder_batch, point_batch, range_batch, voxel_batch
from data.lidar.local_geometry import GEOMETRY_CHANNELS
from data.lidar.scan import Scan
from funcs.lidar.settings import LidarSettings
from models.lidar.cenet import CENet
from models.lidar.cylinder3d import Cylinder3D, pack_cylinder
from models.lidar.minkunet import BLOCKS, MinkUNet, pack_pyramid
from models.lidar.pointunet import PointUNet
from models.lidar.rpvnet import RPVNet
from models.lidar.spvcnn import SPVCNN

CREDITS = {
    "minkunet": "MinkUNet (Choy et al., 2019)",
    "spvcnn": "SPVCNN (Tang et al., 2020)",
    "cylinder3d": "Cylinder3D (Zhu et al., 2021)",
    "rpvnet": "A range-point-voxel network after RPVNet (Xu et al., 2021)",
    "cenet": "CENet (Cheng et al., 2022)",
    "pointunet": "MinkUNet (Choy et al., 2019) between PointNet layers (Qi et al., 2017)",
}


def build_network(settings: LidarSettings, num_classes: int) -> nn.Module:
    model, outputs = settings.model, num_classes + 1
    features = len(settings.features) * (2 if settings.voxel_pooling == "mean_and_spread" else 1)
    attributes = len(settings.attributes)
    trunk = (model.width, model.blocks or BLOCKS[model.depth], model.dropout, model.standardise)
    match model.name:
        case "minkunet":
            return MinkUNet(features, outputs, *trunk)
        case "spvcnn":
            return SPVCNN(features, outputs, *trunk)
        case "pointunet":
            return PointUNet(
                len(settings.features) + GEOMETRY_CHANNELS, outputs, *trunk[:3], standardise=model.standardise
            )
        case "rpvnet":
            return RPVNet(features, 4 + attributes, outputs, *trunk)
        case "cylinder3d":
            return Cylinder3D(8 + attributes, outputs, model.width, settings.cylinder.dense_shape)
        case "cenet":
            return CENet(5 + attributes, outputs, model.width)


def to_batch(settings: LidarSettings, scan: Scan) -> Batch:
    match settings.model.name:
        case "minkunet" | "spvcnn":
            return voxel_batch(scan, settings.voxel_size, settings.features, settings.voxel_pooling)
        case "rpvnet":
            return voxel_batch(
                scan, settings.voxel_size, settings.features, settings.voxel_pooling, settings.range_image
            )
        case "pointunet":
            return point_batch(scan, settings.voxel_size, settings.features)
        case "cylinder3d":
            return cylinder_batch(scan, settings.cylinder, settings.attributes)
        case "cenet":
            return range_batch(scan, settings.range_image, settings.attributes)


def training_batch(settings: LidarSettings, device_type: str, samples: Sequence[Batch]) -> Batch:
    """The samples joined, with their neighbour maps: this runs in the loader's workers, beside the previous step."""
    batch, name = collate(samples), settings.model.name
    if name == "cenet" or not settings.maps_in_loader:
        return batch
    if name == "cylinder3d":
        packed = pack_cylinder(batch.inputs["coords"], settings.cylinder.dense_shape, device_type)
    else:
        packed = pack_pyramid(batch.inputs["coords"], device_type, point_branch=name in ("spvcnn", "rpvnet"))
    return replace(batch, inputs={**batch.inputs, "packed": packed})
