"""The overlay: meshes, a side view, boxes, and what the route worked from, as panels of one picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy.spatial.transform import Rotation

from data.mesh.rasteriser import paint
from data.mesh.scenes import People
from funcs.mesh.detections import Detections
from funcs.palette import class_colours
from models.mesh.architecture import CELL, PATCH
from models.mesh.camera import focal_length
from models.mesh.keypoints import LIMBS, SURE_SCORE, Keypoints

PANEL_SIDES = (448, 720)  # a panel's long side is the image's, held within these
LEVEL_COLOURS = ((255, 70, 70), (255, 220, 60), (235, 235, 235))
SMALL_COLOUR, LARGE_COLOUR = np.array([255, 60, 40]), np.array([40, 130, 255])
UNSURE_COLOUR = (170, 170, 170)
FRAMED_WITHIN = 3.0  # metres
_STICKS = ((5, 6), (11, 12), (5, 11), (6, 12), (5, 7), (7, 9), (6, 8), (8, 10), (11, 13), (13, 15), (12, 14), (14, 16))


def body_colours(count: int) -> np.ndarray:
    """(count, 1, 3), in 0..255."""
    return 0.7 * class_colours(count)[:, None] + 0.3 * 255


def _meshes(backdrop: Image.Image, people: People, faces: np.ndarray, zoom: float, colours: np.ndarray) -> Image.Image:
    intrinsics = people.intrinsics.numpy() * np.array([[zoom], [zoom], [1]], np.float32)
    return Image.fromarray(paint(np.asarray(backdrop), people.vertices.numpy(), intrinsics, faces, colours))


def _side_view(size: tuple[int, int], people: People, faces: np.ndarray, colours: np.ndarray) -> Image.Image:
    """From the camera's right and a little above, so that farther people stand further right.

    It frames the largest person and those near them, since a far bystander would shrink them to specks.
    """
    canvas = np.full((size[1], size[0], 3), 245, np.uint8)
    if not len(people):
        return Image.fromarray(canvas)
    vertices = people.vertices.numpy() @ Rotation.from_euler("yx", (90, 20), degrees=True).as_matrix().T
    roots = people.joints[:, 0].numpy()
    framed = np.linalg.norm(roots - roots[people.largest()], axis=1) <= FRAMED_WITHIN
    vertices -= (vertices[framed].min((0, 1)) + vertices[framed].max((0, 1))) / 2
    focal, near = focal_length(max(size), fov=30), vertices[framed]
    vertices[..., 2] += (np.abs(near[..., :2]) * focal / (0.45 * np.array(size)) - near[..., 2:]).max() + 0.1
    intrinsics = np.array([[focal, 0, size[0] / 2], [0, focal, size[1] / 2], [0, 0, 1]])
    return Image.fromarray(paint(canvas, vertices, intrinsics, faces, colours))


def _boxes(backdrop: Image.Image, found: Detections, zoom: float) -> Image.Image:
    panel = backdrop.copy()
    draw = ImageDraw.Draw(panel)
    for box in found.bodiless_boxes * zoom:
        draw.rectangle(box.tolist(), outline=UNSURE_COLOUR, width=2)
    for box, confidence, rgb in zip(
        found.boxes * zoom, found.confidences, class_colours(len(found.boxes)), strict=True
    ):
        colour = tuple(rgb.tolist())
        draw.rectangle(box.tolist(), outline=colour, width=2)
        draw.text((box[0] + 4, box[3] - 16), f"{confidence:.2f}", "white", stroke_width=2, stroke_fill=colour)
    return panel


def _keypoints(panel: Image.Image, people: Sequence[Keypoints], zoom: float) -> Image.Image:
    """Left joints are white and right ones black."""
    draw = ImageDraw.Draw(panel)
    for seen, rgb in zip(people, class_colours(len(people)), strict=True):
        pixels, radius = seen.pixels * zoom, float(np.clip(seen.size * zoom / 70, 1, 4))
        for stick in map(list, _STICKS):
            if seen.confidences[stick].all():
                draw.line(pixels[stick].ravel().tolist(), tuple(rgb.tolist()), round(radius))
        for index in np.flatnonzero(seen.confidences[LIMBS]) + LIMBS.start:
            draw.circle(pixels[index].tolist(), radius, "white" if index % 2 else "black")
    return panel


def _scale_map(backdrop: Image.Image, scale_map: np.ndarray, zoom: float) -> Image.Image:
    """Red for small people and blue for large ones, as opaque as the map is confident."""
    confidence, scale = scale_map[..., :1], scale_map[..., 1:]
    cells = np.concatenate([SMALL_COLOUR + scale * (LARGE_COLOUR - SMALL_COLOUR), 200 * confidence], -1)
    rows, columns = ((np.arange(side) / (zoom * CELL)).astype(int) for side in (backdrop.height, backdrop.width))
    tint = cells.astype(np.uint8).take(rows, 0, mode="clip").take(columns, 1, mode="clip")
    return Image.alpha_composite(backdrop.convert("RGBA"), Image.fromarray(tint)).convert("RGB")


def _token_grid(backdrop: Image.Image, found: Detections, zoom: float) -> Image.Image:
    panel = backdrop.copy()
    draw = ImageDraw.Draw(panel)
    for level in (2, 1, 0):
        half = (PATCH << level) / 2
        for centre in found.token_centres[found.token_levels == level]:
            draw.rectangle((np.r_[centre - half, centre + half] * zoom).tolist(), outline=LEVEL_COLOURS[level])
    return panel


def draw_overlay(image: np.ndarray, found: Detections, faces: np.ndarray, truth: People | None = None) -> Image.Image:
    """`image` is the resized one that the network saw. The first panel shows `truth` when there is one."""
    zoom = float(np.clip(max(image.shape[:2]), *PANEL_SIDES)) / max(image.shape[:2])
    size = (max(1, round(image.shape[1] * zoom)), max(1, round(image.shape[0] * zoom)))
    backdrop = Image.fromarray(image).resize(size, Image.Resampling.BILINEAR)
    panels, colours = {}, body_colours(len(found.people))
    if found.keypoints is not None:
        panels["keypoints"] = _keypoints(_boxes(backdrop, found, zoom), found.keypoints, zoom)
        colours[[seen.score < SURE_SCORE for seen in found.keypoints]] = UNSURE_COLOUR
    elif truth is None:
        panels["input"] = backdrop.copy()
    else:
        panels["truth"] = _meshes(backdrop, truth, faces, zoom, body_colours(len(truth)))
    panels["meshes"] = _meshes(backdrop, found.people, faces, zoom, colours)
    panels["side view"] = _side_view(size, found.people, faces, colours)
    if found.keypoints is None:
        panels["boxes"] = _boxes(backdrop, found, zoom)
        if found.scale_map is not None:
            panels["scale map"] = _scale_map(backdrop, found.scale_map, zoom)
        panels[f"{len(found.token_levels)} tokens"] = _token_grid(backdrop, found, zoom)

    sheet = Image.new("RGB", (3 * size[0], -(-len(panels) // 3) * size[1]), "white")
    for index, (title, panel) in enumerate(panels.items()):
        ImageDraw.Draw(panel).text((6, 4), title, "white", font_size=14, stroke_width=2, stroke_fill="black")
        sheet.paste(panel, (index % 3 * size[0], index // 3 * size[1]))
    return sheet
