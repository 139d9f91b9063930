import laspy
import numpy as np
import plyfile
import pytest
import torch
from pyproj import CRS, Transformer

from data.formats import las
from data.fusion import colmap
from data.fusion.options import PrepareOptions
from engines import Engine, load_config
from funcs.fusion.prepare import prepare_scenes
from tests.fusion.builders import UTM, batch, field_scene, infer, save


def old_las(path, xyz):
    header = laspy.LasHeader(version="1.2", point_format=1)
    header.scales, header.offsets = np.array([0.0001, 0.0001, 0.01]), UTM + 0.00003
    header.vlrs.append(laspy.vlrs.known.WktCoordinateSystemVlr('LOCAL_CS["grid",UNIT["metre",1]]'))
    cloud = laspy.LasData(header)
    cloud.x, cloud.y, cloud.z = xyz.T
    cloud.gps_time, cloud.classification = np.arange(len(xyz)), np.full(len(xyz), 9)
    cloud.write(path)
    return laspy.read(path)


@pytest.mark.parametrize("route", ["scene", "batch files", "batch files without point_index"])
def test_a_las_cloud_comes_back_whole_with_its_labels(tmp_path, route):
    xyz, labels = field_scene(tmp_path / "in")
    source, folder = old_las(tmp_path / "in/cloud.las", xyz), tmp_path / "in"
    if route != "scene":
        folder = tmp_path / "batches"
        prepare_scenes(tmp_path / "in", folder, PrepareOptions(points_per_file=100))
    for path in folder.glob("*/*.pt") if "without" in route else ():
        torch.save({key: value for key, value in torch.load(path).items() if key != "point_index"}, path)
    (line,), (cloud,) = infer(folder, tmp_path / "out")

    assert (str(cloud.header.version), cloud.point_format.id, line["unseen_points"]) == ("1.4", 6, 5)
    assert cloud.header.vlrs[0].string == source.header.vlrs[0].string
    assert np.array_equal(cloud.xyz, source.xyz) and np.array_equal(cloud.header.scales, source.header.scales)
    assert np.array_equal(cloud.gps_time, source.gps_time) and (np.array(cloud.classification) == 9).all()
    assert cloud.pred_class.tolist() == [255] * 5 + labels[5:].tolist()
    assert cloud.n_views.tolist() == [0] * 5 + [3] * 595
    np.testing.assert_allclose(cloud.confidence, [0] * 5 + np.where(labels[5:], 0.8, 0.9).tolist(), atol=1e-3)


@pytest.mark.parametrize("rule", ["vote", "log_mean"])
def test_classification_is_overwritten_on_request_where_seen(tmp_path, rule):
    xyz, labels = field_scene(tmp_path / "in")
    old_las(tmp_path / "in/cloud.las", xyz)
    export = "task.inference={format: las, overwrite_classification: true, class_codes: [2, 64]}"
    _, (cloud,) = infer(tmp_path / "in", tmp_path / "out", export, f"task.rule={rule}")
    assert np.array(cloud.classification).tolist() == [9] * 5 + np.where(labels[5:], 64, 2).tolist()


@pytest.mark.parametrize("form", [{"text": True}, {"byte_order": ">"}])
def test_a_ply_cloud_keeps_its_precision_and_properties(tmp_path, form):
    xyz, labels = field_scene(tmp_path / "in")
    (tmp_path / "in/cloud.las").unlink()
    xyz += np.random.default_rng(0).uniform(0, 1e-3, xyz.shape)
    columns = [*xyz.T, labels, labels, labels * 255, np.float32(labels / 2)]
    vertices = np.rec.fromarrays(columns, names="x,y,z,red,green,blue,intensity")
    plyfile.PlyData([plyfile.PlyElement.describe(vertices, "vertex")], **form).write(tmp_path / "in/cloud.ply")
    _, (cloud,) = infer(tmp_path / "in", tmp_path / "out")
    np.testing.assert_allclose(cloud.xyz, xyz, atol=1e-6, rtol=0)
    assert np.array_equal(cloud.blue, labels.astype(int) * 65535) and np.array_equal(cloud.source_intensity, labels / 2)
    assert np.array_equal(cloud.pred_class[5:], labels[5:])


@pytest.mark.parametrize("route", ["scene", "batch files"])
@pytest.mark.parametrize("system", [None, 4326], ids=["map", "degrees"])
def test_a_cloud_in_tiles_gets_the_labels_of_the_whole_and_comes_back_as_it_came(tmp_path, route, system):
    xyz, labels = field_scene(folder := tmp_path / "in")
    (folder / "cloud.las").unlink()
    if system:  # the scene goes to the middle of a UTM zone
        (folder / "pose/poses.txt").write_text((folder / "pose/poses.txt").read_text().replace("2600000.", "500000."))
        xyz = np.column_stack(Transformer.from_crs(32632, system, always_xy=True).transform(*(xyz - [2.1e6, 0, 0]).T))
        xyz[:, 2] += np.linspace(0, 0.2, len(xyz))
    north = xyz[:, 1] > np.median(xyz[:, 1])
    parts = {"north": np.flatnonzero(north), "south": np.flatnonzero(~north)}
    for name, rows in parts.items():
        las.write_points(folder / f"{name}.laz", xyz[rows], {"ground_truth": labels[rows]}, crs=system and CRS(system))
    if route == "batch files":
        prepare_scenes(folder, folder := tmp_path / "batches", PrepareOptions(points_per_file=100))
        assert sum((torch.load(path)["target"] == 1).sum() for path in folder.glob("*/*.pt")) == labels.sum()
    Engine("fusion/mean", "infer", run_dir=tmp_path / "out", output_dir=tmp_path / "out").infer(folder)
    for name, rows in parts.items():
        (path,) = (tmp_path / "out").glob(f"*.{name}.cloud.laz")
        cloud = laspy.read(path)
        assert np.array_equal(cloud.xyz, laspy.read(tmp_path / f"in/{name}.laz").xyz)
        assert cloud.pred_class.tolist() == np.where(rows < 5, 255, labels[rows]).tolist()


def test_batch_files_alone_give_a_cloud_for_each_source_and_a_bad_file_fails_alone(tmp_path):
    mixed = batch(0, target=None, source_path=["C:\\data\\a.las"] * 30 + ["b.las"] * 10)
    save(tmp_path / "in", mixed, batch(1, target=None, source_path="b.las"))
    (tmp_path / "in/bad.pt").write_text("no")
    lines, (first, second) = infer(tmp_path / "in", tmp_path / "out", "task.max_views=4")
    assert ["error" in line for line in lines] == [True, False, False] and len(second) == 50
    np.testing.assert_allclose(first.xyz, mixed["coords_int"][:30].numpy() * 0.001 + UTM, atol=1e-8, rtol=0)


@pytest.mark.parametrize("given", ["batches", "batches/train/in.0000.000.pt"])
def test_a_result_is_redone_when_its_source_cloud_comes_back_or_changes(tmp_path, given):
    xyz, _ = field_scene(tmp_path / "in")
    prepare_scenes(tmp_path / "in", tmp_path / "batches", PrepareOptions())
    (tmp_path / "in").rename(tmp_path / "unmounted")
    assert not infer(tmp_path / given, tmp_path / "out")[0][0]["source_found"]
    (tmp_path / "unmounted").rename(tmp_path / "in")
    assert infer(tmp_path / given, tmp_path / "out")[1][0].intensity[7] == 7
    las.write_points(tmp_path / "in/cloud.las", xyz, {"intensity": np.full(600, 3)})
    assert infer(tmp_path / given, tmp_path / "out")[1][0].intensity[7] == 3


def test_a_moved_source_is_found_and_a_changed_one_is_refused(tmp_path):
    xyz, _ = field_scene(tmp_path / "in")
    prepare_scenes(tmp_path / "in", tmp_path / "batches", PrepareOptions())
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    _, (cloud,) = infer(tmp_path / "batches", tmp_path / "a", f"task.inference.source={moved}")
    assert cloud.intensity.tolist() == list(range(600))
    las.write_points(moved / "cloud.las", xyz[::-1], {})
    (line,), _ = infer(tmp_path / "batches", tmp_path / "b", f"task.inference.source={moved}")
    assert "is not the cloud that the batch files were made from" in line["error"]


def test_real_photos_become_a_labelled_cloud(shared_data, tmp_path):
    """The 2D network knows nothing of streets: this shows the way, by score maps and directly, and no accuracy."""
    lund, run_dir = shared_data / "fusion/lund", tmp_path / "segmenter"
    settings = ["task.tile=256", "task.scale=0.25", "task.crop=16", "task.inference.outputs=[scores]"]
    Engine(load_config("segmentation/smoke", settings), "train", run_dir=run_dir).train()
    Engine(None, "infer", run_dir=run_dir, input_dir=lund, output_dir=tmp_path / "scores").infer()
    (report,) = prepare_scenes(lund, tmp_path / "batches", PrepareOptions(scores=str(tmp_path / "scores")))
    assert report["unmatched"] == {"photos_without_pose": ["01.jpg", "29.jpg"]} and report["coverage"] > 0.99

    _, (cloud,) = infer(tmp_path / "batches", tmp_path / "a")
    _, (direct,) = infer(lund, tmp_path / "b", f"task.prepare.segmenter={run_dir}")
    np.testing.assert_allclose(cloud.xyz, colmap.read_points(lund / "sparse/points3D.bin")[0], atol=1e-6)
    assert np.array_equal(cloud.points.array, direct.points.array)
