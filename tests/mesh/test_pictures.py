"""Shading, and the side view."""

import numpy as np
import trimesh

from data.mesh.rasteriser import paint
from data.mesh.scenes import pose_people
from funcs.mesh.detections import Detections
from funcs.mesh.pictures import draw_overlay

CAMERA = np.array([[1000.0, 0, 100], [0, 1000, 100], [0, 0, 1]])


def test_a_coarse_ball_is_shaded_like_a_true_one():
    ball, colour = trimesh.creation.icosphere(2), np.full((1, 1, 3), 255)
    x, y = (np.mgrid[60:140, 60:140][::-1] + 0.5 - 100) / 100
    truth = 255 * (0.45 * -y + 0.9 * np.sqrt(1 - x**2 - y**2))  # Lambert's law, from afar
    errors = []
    for flat in (False, True):
        scene = (ball.vertices[None] + (0, 0, 100), CAMERA * [10, 10, 1], ball.faces, colour)
        image = paint(np.zeros((200, 200, 3), np.uint8), *scene, ambient=0, flat=flat)
        errors.append(np.abs(image[60:140, 60:140, 0] - truth).max())
    assert errors[0] < 8 < 15 < errors[1]


def test_a_far_bystander_does_not_shrink_the_side_view(anny):
    def covered(places):
        poses = np.tile([np.pi, *[0] * 71], (len(places), 1))
        people = pose_people(anny, poses, np.zeros((len(places), 10)), np.array(places), CAMERA)
        found = Detections(people, np.ones(len(places)), np.tile([0.0, 0, 9, 9], (len(places), 1)))
        sheet = np.asarray(draw_overlay(np.zeros((448, 448, 3), np.uint8), found, anny["neutral"].faces.numpy()))
        return (sheet[30:448, 896:] != 245).any(2).mean()

    assert covered([[0, 0, 4], [2, 0, 40]]) == covered([[0, 0, 4]]) > 0.05
