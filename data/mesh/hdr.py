"""HDR pictures as an ordinary screen should show them, by the levels of ITU-R BT.2100 and BT.2408."""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

PQ, HLG = 16, 18  # transfer characteristics, as ITU-T H.273 numbers them
REFERENCE_WHITE, HLG_PEAK = 203, 1000  # cd/m²
KNEE = 0.6  # of reference white; brighter light is compressed into what is left
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_STEPS = 52  # along each side of the table, so that every fifth 8-bit level is on its grid


def _light(signal: np.ndarray, transfer: int) -> np.ndarray:
    """(N, 3) in 0..1 -> cd/m² on a reference display."""
    if transfer == PQ:
        power = signal ** (1 / 78.84375)
        return 10_000 * ((power - 0.8359375).clip(0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    return HLG_PEAK * (scene @ _LUMINANCE)[:, None] ** 0.2 * scene


@cache
def _table(transfer: int) -> ImageFilter.Color3DLUT:
    signal = np.indices([_STEPS] * 3).reshape(3, -1).T[:, ::-1] / (_STEPS - 1)  # red changes fastest
    light = (_light(signal, transfer) / REFERENCE_WHITE @ _TO_BT709.T).clip(0)
    # All three channels are scaled alike, so that a highlight keeps its hue.
    brightest = light.max(1, keepdims=True).clip(KNEE)
    light *= (KNEE + (1 - KNEE) * np.tanh((brightest - KNEE) / (1 - KNEE))) / brightest
    return ImageFilter.Color3DLUT(_STEPS, (light ** (1 / 2.4)).astype(np.float32))


def tone_mapped(image: Image.Image, transfer: int) -> Image.Image:
    """BT.709 from BT.2020 RGB in either HDR transfer. Any other picture is returned as it is."""
    return image.filter(_table(transfer)) if transfer in (PQ, HLG) else image
