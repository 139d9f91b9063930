"""Each network that the settings can name: how it is built, and the view of a scan that it takes."""

from torch import nn

from data.lidar.scan import Scan
from data.lidar.views import View, cylinder_view, range_view, voxel_view
from funcs.lidar.settings import LidarSettings
from models.lidar.cenet import CENet
from models.lidar.cylinder3d import Cylinder3D
from models.lidar.minkunet import BLOCKS, MinkUNet
from models.lidar.rpvnet import RPVNet
from models.lidar.spvcnn import SPVCNN

CREDITS = {
    "minkunet": "MinkUNet (Choy et al., 2019)",
    "spvcnn": "SPVCNN (Tang et al., 2020)",
    "cylinder3d": "Cylinder3D (Zhu et al., 2021)",
    "rpvnet": "RPVNet (Xu et al., 2021)",
    "cenet": "CENet (Cheng et al., 2022)",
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
        case "rpvnet":
            return RPVNet(features, 4 + attributes, outputs, *trunk)
        case "cylinder3d":
            radius, azimuth, height = settings.cylinder.bins
            return Cylinder3D(8 + attributes, outputs, (radius, azimuth, height), model.width)
        case "cenet":
            return CENet(5 + attributes, outputs, model.width)


def to_view(settings: LidarSettings, scan: Scan) -> View:
    match settings.model.name:
        case "minkunet" | "spvcnn":
            return voxel_view(scan, settings.voxel_size, settings.features, settings.voxel_pooling)
        case "rpvnet":
            return voxel_view(
                scan, settings.voxel_size, settings.features, settings.voxel_pooling, settings.range_image
            )
        case "cylinder3d":
            return cylinder_view(scan, settings.cylinder, settings.attributes)
        case "cenet":
            return range_view(scan, settings.range_image, settings.attributes)
