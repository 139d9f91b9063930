"""Pictures of a classifier's predictions."""

import math
from collections.abc import Callable, Sequence

from PIL import Image, ImageDraw
from torch import Tensor

from data.image.pictures import as_shown

_TILE, _CAPTION, _COLUMNS, _MOST = 96, 16, 8, 32  # pixels, pixels, tiles, tiles


def prediction_sheet(view: Callable[[int], Tensor], answers: Sequence[tuple[str, str]]) -> Image.Image:
    """The images that `view` gives by index, mistakes first. `answers` are each one's truth and prediction."""
    shown = sorted(range(len(answers)), key=lambda index: answers[index][0] == answers[index][1])[:_MOST]
    sheet = Image.new(
        "RGB", (min(len(shown), _COLUMNS) * _TILE, math.ceil(len(shown) / _COLUMNS) * (_TILE + _CAPTION)), "white"
    )
    for place, index in enumerate(shown):
        tile = Image.new("RGB", (_TILE, _TILE + _CAPTION), "white")
        pixels = as_shown(view(index).cpu().numpy())
        tile.paste(Image.fromarray(pixels).resize((_TILE - 2, _TILE - 2)), (1, 1))
        truth, prediction = answers[index]
        caption, colour = (prediction, "darkgreen") if truth == prediction else (f"{prediction} ({truth})", "red")
        ImageDraw.Draw(tile).text((2, _TILE), caption, fill=colour)
        sheet.paste(tile, (place % _COLUMNS * _TILE, place // _COLUMNS * (_TILE + _CAPTION)))
    return sheet
