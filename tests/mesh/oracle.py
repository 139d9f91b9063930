"""A stand-in for the network that answers with a batch's own truth."""

import torch
from roma import rotvec_to_rotmat

from models.mesh.encoder import Encoding
from models.mesh.network import Prediction
from models.mesh.rotations import matrix_to_six


def truth_as_prediction(batch, sizes, layers=1):
    """People fill each image's last queries, backwards, with a logit of 20; the others have -20."""
    shape = (len(batch.images), sizes.queries)
    slots = (batch.owners, torch.cat([sizes.queries - 1 - torch.arange(count) for count in batch.people_per_image]))
    people = batch.people

    def spread(values, spare):
        filled = torch.as_tensor(spare, dtype=torch.float32).expand(*shape, *values.shape[1:]).clone()
        filled[slots] = values
        return filled.expand(layers, *filled.shape).clone()

    nothing = torch.zeros(len(batch.images), 0, 2)
    map_logits = batch.scale_map.logit(1e-7)
    return Prediction(
        logits=spread(torch.full((len(people),), 20.0), -20),
        boxes=spread(batch.boxes, 0.1),
        poses=spread(matrix_to_six(rotvec_to_rotmat(people.poses)), [1, 0, 0, 1, 0, 0]),
        shapes=spread(people.shapes, 0),
        translations=spread(people.translations, [30, 0, 9]),
        encoding=Encoding(nothing, nothing, nothing, nothing[..., 0].long(), nothing[..., 0].bool(), map_logits),
    )
