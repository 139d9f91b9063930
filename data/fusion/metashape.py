"""Agisoft Metashape's calibration XML (Tools > Camera Calibration > Save)."""

import re
from pathlib import Path
from xml.etree import ElementTree

from data.fusion.cameras import Lens
from data.input_errors import InputError
from data.text_files import read_text

_TERMS = ("width", "height", "f", "cx", "cy", "b1", "b2", "k1", "k2", "k3", "k4", "p1", "p2")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FIX = "In Metashape, save the adjusted calibration in the 'Agisoft Camera Calibration' format."


def read_calibration(path: Path) -> Lens:
    try:
        root = ElementTree.fromstring(read_text(path).strip())
    except ElementTree.ParseError as error:
        raise InputError(f"{path} is not XML ({error}). {_FIX}") from error
    if root.tag != "calibration":
        raise InputError(f"{path} holds <{root.tag}>, not <calibration>. {_FIX}")
    terms = dict.fromkeys(_TERMS, 0.0)
    for element in root:
        name, text = element.tag, (element.text or "0").strip()
        if name == "projection" and text != "frame":
            raise InputError(f"{path} describes a {text} camera; only frame cameras are supported. Undistort first.")
        if name in terms:
            if not _NUMBER.fullmatch(text):
                raise InputError(f"{path}: <{name}> is '{text}', not a number. {_FIX}")
            terms[name] = float(text)
        elif name != "date" and _NUMBER.fullmatch(text) and float(text):
            raise InputError(
                f"{path} has the unsupported term {name} = {text}. Calibrate with only {', '.join(_TERMS[2:])}."
            )
    width, height, f = terms["width"], terms["height"], terms["f"]
    try:
        return Lens(
            int(width), int(height), fx=f + terms["b1"], fy=f, cx=width / 2 + terms["cx"], cy=height / 2 + terms["cy"],
            k1=terms["k1"], k2=terms["k2"], k3=terms["k3"], k4=terms["k4"], p1=terms["p2"], p2=terms["p1"],
            skew=terms["b2"],
        )  # fmt: skip
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path} needs a positive <width>, <height> and <f>. {_FIX}") from error


def write_calibration(path: Path, lens: Lens) -> None:
    values = (
        lens.width, lens.height, lens.fy, lens.cx - lens.width / 2, lens.cy - lens.height / 2, lens.fx - lens.fy,
        lens.skew, lens.k1, lens.k2, lens.k3, lens.k4, lens.p2, lens.p1,
    )  # fmt: skip
    terms = "".join(f"  <{name}>{value}</{name}>\n" for name, value in zip(_TERMS, values, strict=True))
    path.write_text(f"<calibration>\n  <projection>frame</projection>\n{terms}</calibration>\n")
