"""Train `mesh/synthetic` and score it on held-out scenes, beside two baselines that are harder than the mean pose.

    python -m benchmarks.mesh_synthetic RUN_DIR

A run folder that already has a checkpoint is only scored. Fails under F1 0.90, or when MPJPE is not 15% under the
mean pose's.
"""

import sys
from pathlib import Path

import numpy as np

import engines
from data.mesh.scenes import pose_people
from data.mesh.synthetic import PoseSampler
from engines import Engine, load_config
from funcs.mesh.metrics import mean_distance, on_hips


def centred_joints(people):
    return np.array([on_hips(joints, joints) for joints in people.joints[:, :24].numpy()]).reshape(-1, 24, 3)


def baselines(task):
    """MPJPE of the set's own average joints, and of mean limbs given each person's true root rotation and shape."""
    mean_pose = PoseSampler(task.bodies["neutral"].rest_joints.numpy()).mean()
    truth, facing = [], []
    for scene in task.scenes("synthetic"):
        people = scene.people
        poses = people.poses.numpy().copy()
        poses[:, 1:] = mean_pose[1:]
        turned = pose_people(task.bodies, poses, people.shapes.numpy(), people.translations.numpy(), np.eye(3))
        truth.extend(centred_joints(people))
        facing.extend(centred_joints(turned))
    return mean_distance(np.mean(truth, 0), np.array(truth)), mean_distance(np.array(facing), np.array(truth))


def main():
    if len(sys.argv) != 2:
        return __doc__
    run_dir = Path(sys.argv[1])
    if not any(run_dir.glob("ckpts/epoch_*")):
        Engine(load_config("mesh/synthetic"), "train", run_dir=run_dir).train()
    metrics = Engine(None, "eval", run_dir=run_dir, overrides=["task.eval_sets=[synthetic]"]).eval()["synthetic"]
    average, facing = baselines(engines.load(run_dir).task)
    print(f"F1 {metrics['f1']:.3f} on {metrics['people']} people; MPJPE {metrics['mpjpe']:.0f} mm")
    print(f"Mean pose {metrics['mpjpe_mean_pose']:.0f}; average joints {average:.0f}; true facing {facing:.0f}")
    return not (metrics["f1"] >= 0.9 and metrics["mpjpe"] <= 0.85 * metrics["mpjpe_mean_pose"])


if __name__ == "__main__":
    sys.exit(main())
