"""The tools under `stepkeel fusion`."""

COMMANDS = {"prepare": ("funcs.fusion.prepare", "turn scenes (photos, poses, a cloud and 2D scores) into batch files")}
