import pickle

import numpy as np
import pytest
import torch

from data.lidar.batches import RangeImage, collate, voxel_batch
from data.lidar.scan import Piece, Scan
from data.lidar.scan_files import BinLayout, read_scan
from data.lidar.simulated import Simulation, simulate
from engines import Step, Summed
from funcs.lidar.networks import CREDITS, build_network, to_batch, training_batch
from funcs.lidar.prediction import _probabilities, predict, predict_each
from funcs.lidar.settings import LidarSettings, ModelSettings
from funcs.lidar.task import LidarTask
from models.lidar import kernel_map
from models.lidar.cenet import neighbour_vote
from models.lidar.layers import Logits
from models.lidar.minkunet import pyramid
from models.lidar.sorting import stable_order
from models.lidar.sparse_grid import SparseGrid

SCANS = [simulate(Simulation(rings=16, columns=48), "train", index) for index in range(2)]


def tiny(name):
    torch.manual_seed(0)
    model = ModelSettings(name, width=0.125, depth=10, standardise=True)
    task = LidarTask(LidarSettings("simulated", model=model, voxel_size=0.4, range_image=RangeImage(16, 48)))
    return task, task.build_model()


def total_loss(task, model, scans):
    batch = collate([to_batch(task.settings, scan) for scan in scans])
    terms, counts = task.loss(model, batch, Step(0, 0, 1, {})), task.counts(batch)
    return sum(t.total / max(counts[t.per], 1) if isinstance(t, Summed) else t for t in terms.values())


@pytest.mark.parametrize(
    ("model", "parameters"),
    [
        (ModelSettings("minkunet", 0.5, 18), 5_439_124),
        (ModelSettings("minkunet", 1.0, 18), 21_731_092),
        (ModelSettings("minkunet", 1.0, 34), 37_882_900),
        (ModelSettings("minkunet", 1.6, 34), 96_546_297),
        (ModelSettings("spvcnn", 1.0, 18), 21_785_780),
    ],
)
def test_parameter_counts_are_those_of_openpcseg(model, parameters):
    with torch.device("meta"):
        network = build_network(LidarSettings(model=model), 19)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters


def test_voxel_and_pair_counts_of_a_real_scan(shared_data):
    scan = read_scan(shared_data / "lidar/semantickitti/sequences/08/velodyne/000000.bin", BinLayout())
    grids = pyramid(voxel_batch(scan, 0.05, ["z"]).inputs["coords"])
    assert [len(scan), *map(len, grids)] == [123_389, 94_625, 68_931, 42_166, 21_525, 9_522]
    assert grids[0].submanifold_map((3, 3, 3)).num_pairs == 286_263
    heights = [np.median(scan.inclination[scan.rings == ring]) for ring in range(64)]
    assert scan.rings.max() == 63
    assert (np.diff(heights) < 0).all()


@pytest.mark.parametrize("name", CREDITS)
def test_every_parameter_learns_and_the_loss_falls(name):
    task, model = tiny(name)
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(total_loss(task, model, SCANS))
        losses[-1].backward()
        optimizer.step()
    assert [name for name, parameter in model.named_parameters() if parameter.grad is None] == []
    assert losses[-1] < 0.85 * losses[0]


def test_counts_are_the_weights_that_the_loss_sums():
    task = LidarTask(LidarSettings("simulated", voxel_size=1.0, weigh_by_points=True, class_weights={"person": 0.5}))
    xyz = np.array([[0, 0, 0]] * 3 + [[5, 0, 0]] * 2 + [[9, 0, 0]])
    batch = to_batch(task.settings, Scan.of(xyz, [1, 1, 1, 2, 2, 0], intensity=np.zeros(6)))
    terms = task.loss(lambda **_: Logits(torch.zeros(3, 10)), batch, Step(0, 0, 1, {}))
    assert task.counts(batch)["cells"] == 3 + 2 * 0.5
    assert terms["cross_entropy"].total.item() == pytest.approx(4 * np.log(10))


@pytest.mark.parametrize("name", CREDITS)
@torch.no_grad()
def test_scans_in_a_batch_do_not_touch(name):
    task, model = tiny(name)
    samples = [to_batch(task.settings, scan) for scan in SCANS]

    def per_point(sample):
        return model.eval()(**sample.inputs).main.movedim(1, -1).flatten(0, -2)[sample.point_cells]

    torch.testing.assert_close(per_point(collate(samples)), torch.cat([per_point(sample) for sample in samples]))


@pytest.mark.parametrize("name", CREDITS)
@pytest.mark.parametrize("points", [0, 1])
def test_nearly_empty_scans_train_and_predict(name, points):
    task, model = tiny(name)
    scan = SCANS[0].select(np.arange(points))
    total_loss(task, model, [scan]).backward()
    assert all(tensor.isfinite().all() for tensor in [*model.buffers(), *(p.grad for p in model.parameters())])
    assert predict(
        model.eval().requires_grad_(False), task.settings, task.label_map.names, Piece(scan, np.ones(points, bool))
    ).shape == (points,)


@pytest.mark.parametrize("name", CREDITS)
def test_bfloat16_gives_nearly_the_same_loss(name):
    task, model = tiny(name)
    with torch.autocast("cpu", torch.bfloat16):
        rough = total_loss(task, model, SCANS)
    rough.backward()
    assert rough.item() == pytest.approx(total_loss(task, model, SCANS).item(), rel=0.05)


@pytest.mark.parametrize("name", CREDITS)
@torch.no_grad()
def test_faulty_points_get_a_label_and_change_no_other(name):
    task, model = tiny(name)
    clean = Scan.of(SCANS[0].xyz, intensity=SCANS[0].attributes["intensity"])
    faults = [[np.nan, 0, 0], [0, np.inf, 0], [1e30, 0, 0]]
    faulty = Scan.of(np.vstack([faults, clean.xyz]), intensity=np.append([np.nan, 0, 0], clean.attributes["intensity"]))
    labels = [
        predict(model.eval(), task.settings, task.label_map.names, Piece(scan, np.ones(len(scan), bool)))
        for scan in (clean, faulty)
    ]
    assert np.array_equal(labels[1][3:], labels[0])
    assert labels[1].min() >= 1


def test_a_hidden_point_takes_the_class_of_neighbours_at_its_own_range():
    classes, ranges = torch.zeros(5, 8, dtype=torch.long), torch.full((5, 8), 20.0)
    classes[:, 0], ranges[:, 0] = 1, 5.0  # a pole in front of a wall, on the image's seam
    probabilities = torch.nn.functional.one_hot(classes).float()
    votes = neighbour_vote(probabilities, ranges, torch.tensor([16, 16, 16]), torch.tensor([5.0, 20.2, 60.0]))
    assert votes.argmax(dim=1).tolist() == [1, 0, 1]


@pytest.mark.parametrize("name", sorted(set(CREDITS) - {"cenet"}))
def test_maps_from_the_loader_give_the_same_gradients_and_leave_nothing_to_build(name, monkeypatch):
    task, model = tiny(name)
    samples = [to_batch(task.settings, scan) for scan in SCANS]

    def gradients(batch):
        return torch.autograd.grad(model(**batch.inputs).main.square().sum(), model.parameters(), allow_unused=True)

    wanted, batch = (
        gradients(collate(samples)),
        pickle.loads(pickle.dumps(training_batch(task.settings, "cpu", samples))),
    )
    for builder in ("window_pairs", "_build_strided"):
        monkeypatch.delattr(SparseGrid, builder)
    monkeypatch.delattr(kernel_map, "_blocks")
    torch.testing.assert_close(gradients(batch), wanted, rtol=0, atol=0)


def test_the_quick_sort_is_stable():
    keys = torch.randint(-5, 5, (3, 200), generator=torch.Generator().manual_seed(0), dtype=torch.int32) * 2**28
    assert torch.equal(stable_order(keys), keys.argsort(stable=True))


@pytest.mark.parametrize("name", CREDITS)
def test_scans_that_share_a_forward_get_what_they_get_alone(name):
    task, model = tiny(name)
    arguments, scans = (model.eval(), task.settings, task.label_map.names), [SCANS[0].select(np.arange(99)), SCANS[1]]
    with torch.no_grad():
        alone = [next(_probabilities(*arguments, [scan])) for scan in scans]
        torch.testing.assert_close(list(_probabilities(*arguments, scans)), alone, rtol=0, atol=1e-6)
        pieces = [Piece(scan, np.ones(len(scan), bool)) for scan in (scans[0].select(np.arange(0)), scans[0])]
        (empty, _), (labels, _) = predict_each(*arguments, pieces)
    assert (len(empty), labels.tolist()) == (0, (alone[0].argmax(dim=1) + 1).tolist())
