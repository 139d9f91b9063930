"""Videos' animations, as other programs read them: Khronos's validator, and Blender's own skinning and BVH import.

python -m benchmarks.mesh_animation OUTPUT_DIR

Needs `pip install bpy`, and `npm install gltf-validator` in the working folder or on NODE_PATH. The videos must have
even frame times, and the open body. Fails on a validator error, or a point that is a millimetre or a pixel off.
"""

import json
import subprocess
import sys
from pathlib import Path

import bpy
import numpy as np
import torch
from bpy_extras.object_utils import world_to_camera_view
from mathutils import Vector
from roma import rotvec_to_rotmat

from data.mesh.body_files import read_anny
from models.mesh.body import BONE_NAMES

VALIDATE = """require("gltf-validator").validateBytes(new Uint8Array(require("fs").readFileSync(process.argv[1])))
.then(report => console.log(JSON.stringify(report.issues)))"""
TO_WORLD = np.array([[1, 0, 0], [0, 0, 1], [0, -1, 0]])  # from Blender's axes, whose z is up
EVERY = 7  # rows


def vertex_error(path, saved, body):
    """The most millimetres between a vertex as Blender skins it and the body's own, and pixels through its camera."""
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.import_scene.gltf(filepath=str(path))
    scene, errors, misses, size = bpy.context.scene, [], [], 2 * saved["intrinsics"][:2, 2]
    scene.render.resolution_x, scene.render.resolution_y = size.astype(int)
    for row in range(0, len(saved["times"]), EVERY):
        # A person appears exactly at their first frame's time, which rounding could miss.
        frame, part = divmod((saved["times"][row] + 1e-6) * scene.render.fps, 1)
        scene.frame_set(int(frame), subframe=part)
        person = scene.objects[f"person_{saved['track_ids'][row]}"].evaluated_get(bpy.context.evaluated_depsgraph_get())
        theirs = np.array([person.matrix_world @ vertex.co for vertex in person.data.vertices]) @ TO_WORLD.T
        pose, shape, shift = (torch.tensor(saved[key][[row]]) for key in ("poses", "shapes", "translations"))
        ours = body(rotvec_to_rotmat(pose.view(1, 24, 3)), shape)[0][0] + shift
        ours = np.c_[ours, np.ones(len(ours))] @ saved["camera_to_world"][row, :3].T
        errors.append(np.linalg.norm(theirs - ours, axis=1).max())
        shown = [
            world_to_camera_view(scene, scene.objects["camera"], Vector(x))[:2]
            for x in saved["joints_world"][row] @ TO_WORLD
        ]
        misses.append(np.abs((np.array(shown) * (1, -1) + (0, 1)) * size - saved["joints_2d"][row]).max())
    return 1000 * max(errors), max(misses)


def joint_error(path, joints):
    bpy.ops.wm.read_factory_settings(use_empty=True)
    bpy.ops.import_anim.bvh(filepath=str(path), global_scale=0.01)
    rig, errors = bpy.context.object, []
    for frame in range(0, len(joints), EVERY):
        bpy.context.scene.frame_set(frame + 1)  # its importer never starts before frame 1
        theirs = np.array([rig.matrix_world @ rig.pose.bones[name].head for name in BONE_NAMES]) @ TO_WORLD.T
        errors.append(np.linalg.norm(theirs - joints[frame, :24], axis=1).max())
    return 1000 * max(errors)


def main(output_dir):
    body, passed = read_anny(), []
    for path in sorted(Path(output_dir).rglob("*.animation.glb")):
        stem = str(path).removesuffix(".animation.glb")
        issues, saved = (
            json.loads(subprocess.check_output(["node", "-e", VALIDATE, path])),
            np.load(f"{stem}.people.npz"),
        )
        vertices, pixels = vertex_error(path, saved, body)
        joints = joint_error(f"{stem}.bvh_0.bvh", saved["joints_world"][saved["track_ids"] == 0])
        print(
            f"{path.name}: {issues['numErrors']} errors, {issues['numWarnings']} warnings. In Blender "
            f"{bpy.app.version_string}, vertices are within {vertices:.3f} mm and the BVH's joints {joints:.3f} mm; "
            f"its camera shows them within {pixels:.2f} px"
        )
        passed.append(not issues["numErrors"] and max(vertices, joints, pixels) < 1)
    return not (passed and all(passed))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
