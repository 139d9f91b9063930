"""A picture for checking that the cloud and the photos line up."""

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from data.fusion.photo_samples import read_photo
from data.fusion.scene_views import SceneViews

_PHOTOS = 3
_PANEL_WIDTH = 640
_NEAR_TO_FAR = np.array([(255, 40, 40), (255, 230, 0), (0, 230, 90), (0, 200, 255), (90, 60, 255)])


def alignment_picture(views: SceneViews) -> Image.Image:
    """A few photos above the same photos with their visible points, red when near and blue when far."""
    spread = np.unique(np.linspace(0, len(views.used_photos) - 1, _PHOTOS).astype(int))
    columns = [_column(views, views.used_photos[index]) for index in spread]
    sheet = Image.new("RGB", (_PANEL_WIDTH * len(columns), max(column.height for column in columns)))
    for index, column in enumerate(columns):
        sheet.paste(column, (index * _PANEL_WIDTH, 0))
    return sheet


def _column(views: SceneViews, number: int) -> Image.Image:
    photo, rows = views.photos[number], views.visible(number)
    lens = photo.camera.lens
    height = max(round(_PANEL_WIDTH * lens.height / lens.width), 1)
    plain = np.asarray(Image.fromarray(read_photo(photo)).resize((_PANEL_WIDTH, height)))
    hit = photo.camera.project(views.cloud.xyz[rows[:: len(rows) // 500_000 + 1]])
    rank = hit.depth.argsort().argsort() / max(len(hit.depth) - 1, 1)
    stops = np.linspace(0, 1, len(_NEAR_TO_FAR))
    colours = np.column_stack([np.interp(rank, stops, channel) for channel in _NEAR_TO_FAR.T])
    x, y = (hit.u * _PANEL_WIDTH / lens.width).astype(int), (hit.v * height / lens.height).astype(int)
    reach, marked = int(len(rows) < 40_000), plain.copy()
    for down, right in np.ndindex(2 * reach + 1, 2 * reach + 1):
        at = np.clip(y + down - reach, 0, height - 1), np.clip(x + right - reach, 0, _PANEL_WIDTH - 1)
        marked[at] = 0.7 * colours + 0.3 * plain[at]
    column = Image.fromarray(np.vstack([plain, marked]))
    caption = f"{photo.camera.name}: {len(rows):,} visible points"
    ImageDraw.Draw(column).text(
        (6, 4), caption, "white", ImageFont.load_default(15), stroke_width=2, stroke_fill="black"
    )
    return column
