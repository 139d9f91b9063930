"""One small dataset, kept in every way that people keep one. Each image's file holds its true class and split."""

import json
import os
import random
import unicodedata

import openpyxl
import pytest

from data.image.label_tables import LayoutKeys
from data.image.layouts import read_layout
from data.split_names import SplitChoice
from engines.errors import InputError

CLASSES = ("cat", "dög")
SAMPLES = [
    {"id": f"{10 * place + number:03}", "n": number, "split": split, "label": label, "cat": int(label == "cat")}
    for place, split in enumerate(("train", "val", "test"))
    for number, label in enumerate(CLASSES * 2)
]


class Folder:
    def __init__(self, root):
        self.root = root

    def write(self, name, content="", encoding="utf-8"):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_bytes(content.encode(encoding))
        return self

    def images(self, pattern, **names):
        """`names` renames splits, or with None, leaves one out."""
        for sample in self._samples(names):
            self.write(pattern.format(**sample), f"{sample['true_split']} {sample['label']}")
        return self

    def table(self, name, header, row, encoding="utf-8", footer="", **names):
        lines = [header, *(row.format(**sample, dog=1 - sample["cat"]) for sample in self._samples(names)), footer]
        return self.write(name, "\r\n".join(lines), encoding)

    def workbook(self, name, header, row, **names):
        book = openpyxl.Workbook()
        for line in (header, *(row.format(**sample) for sample in self._samples(names))):
            book.active.append([int(cell) if cell.isdecimal() else cell for cell in line.split(",")])
        book.save(self.root / name)
        return self

    def folders(self, *names):
        for name in names:
            self.write(f"{name}/1.png").write(f"{name}/2.png")
        return self

    def link(self, name, target):
        (self.root / name).symlink_to(target)
        return self

    def decompose(self, name):
        (self.root / name).rename(self.root / unicodedata.normalize("NFD", name))

    def _samples(self, names):
        for sample in SAMPLES:
            if name := names.get(sample["split"], sample["split"]):
                yield sample | {"split": name, "true_split": sample["split"]}


NESTED, FLAT = "{split}/{label}/{id}.jpg", "images/{id}.jpg"
TRAIN = {"val": None, "test": None}
ALL = ("train", "val", "test")
SETS = {"a.png": ("cat", "dog"), "b.png": ("dog",), "c.png": ("cat", "fox")}
JSON_ROW = '{{"file_name": "{id}.jpg", "label": "{label}"}}'


def flat(folder, *table, **options):
    return folder.images(FLAT, **TRAIN).table(*table, **TRAIN, **options)


def each_split(folder, name, header, row):
    for split in ALL:
        folder.table(name.format(split), header, row, **{other: None for other in ALL if other != split})


# name: (make it, the splits that it has, what is said to be left out, keys)
READ = {
    "clean": (lambda f: f.images(NESTED), ALL),
    "no splits": (lambda f: f.images("{label}/deep/er/{id}.JPG", **TRAIN), ["train"]),
    "Train Data": (lambda f: f.images(NESTED, train="Train Data", val="Validation Data", test="Test Data"), ALL),
    "training_set": (lambda f: f.images(NESTED, train="training_set", val=None, test="test_set"), ["train", "test"]),
    "Testing and dev": (lambda f: f.images(NESTED, train="Training", val="dev", test="Testing"), ALL),
    "cars_train": (lambda f: f.images("cars_" + NESTED), ALL),
    "doubled by unzipping": (
        lambda f: f.images("seg_{split}/seg_" + NESTED).folders("seg_pred/seg_pred"),
        ALL,
        "2 image(s) in seg_pred/",
    ),
    "inside an archive's folder": (lambda f: f.images("archive/data/" + NESTED).write("cover.png"), ALL, "cover.png"),
    "splits inside classes": (lambda f: f.images("{label}/{split}/{id}.jpg"), ALL),
    "unlabelled test": (lambda f: f.images(NESTED, test=None).folders("test/images"), ALL[:2], "2 image(s) in test/"),
    "new photos beside train": (lambda f: f.images(NESTED, **TRAIN).folders("infer"), ["train"], "in infer/"),
    "macOS": (lambda f: f.images(NESTED).write("__MACOSX/train/cat/._000.jpg").decompose("val/dög"), ALL),
    "link to a class": (lambda f: f.images(NESTED).link("train/best", "dög"), ALL, "2 image(s) met a second time"),
    "dead link": (lambda f: f.images(NESTED).link("train/fox", "unmounted"), ALL, "1 dead link(s), such as train/fox"),
    "raw photos": (lambda f: f.images(NESTED).write("train/fox/1.CR2").write("train/fox/1.rgb"), ALL, "1 .cr2 file"),
    "val chosen": (
        lambda f: f.images(NESTED).folders("valid/cat"),
        ALL,
        "in valid/",
        {"splits": SplitChoice(val="val")},
    ),
    "splits of any name": (
        lambda f: f.images(NESTED, train="a", val="b", test="c"),
        ALL,
        "",
        {"splits": SplitChoice("a", "b", "c")},
    ),
    "folders and a table that agrees": (
        lambda f: f.images(NESTED).table("labels.csv", "id,label", "{id},{cat}"),
        ALL,
        "1 .csv file",
    ),
    "Tiny ImageNet": (
        lambda f: (
            f.images("train/{label}/images/{id}.JPEG", **TRAIN)
            .images("{split}/images/{id}.JPEG", train=None)
            .table("val/val_annotations.txt", "", "{id}.JPEG\t{label}\t0\t{n}\t63\t63", train=None, test=None)
        ),
        ALL[:2],
        "4 image(s) in test/",
    ),
    "GTSRB": (
        lambda f: (
            f.images(NESTED, **TRAIN)
            .images("{split}/{n}.png", train=None, val=None)
            .table("Train.csv", "Width,ClassId,Path", "9,{label},train/{label}/{id}.jpg", **TRAIN)
            .table("Test.csv", "Width,ClassId,Path", "9,{label},test/{n}.png", train=None, val=None)
        ),
        ["train", "test"],
        "Train.csv",
    ),
    "placeholders for test labels": (
        lambda f: (
            flat(f, "train.csv", "id,label", "{id},{label}")
            .folders(*"uvwxy")
            .write("test.csv", "id,label\n" + "".join(f"{name}/{n},-1\n" for name in "uvwxy" for n in (1, 2)))
        ),
        ["train"],
        "10 test image(s) whose labels are all the same",
    ),
    "kaggle": (
        lambda f: (
            f.images("{split}/{n}.jpg", val=None)
            .table("labels.csv", "id,label", "{n},{label}", **TRAIN)
            .table("sample_submission.csv", "id,label", "{n},cat", **TRAIN)
        ),
        ["train"],
        "4 image(s) in test/",
    ),
    "kaggle, with a training image deleted": (
        lambda f: (
            f.images("{split}/{n}.jpg", val=None)
            .write("test/4.jpg")
            .table("train.csv", "id,label", "{n},{label}", footer="4,cat", **TRAIN)
        ),
        ["train"],
        "1 row(s) of train.csv whose image is not in their split",
    ),
    "a running number beside the names": (
        lambda f: flat(f, "a.csv", "Nr,Bild,label", "{n}{n},{id}.jpg,{label}"),
        ["train"],
        "",
        {"image_column": "Bild"},
    ),
    "labels first, no header": (lambda f: flat(f, "a.csv", "", "{label},{id}.jpg"), ["train"]),
    "fastai": (
        lambda f: f.images(FLAT, test=None).table(
            "a.csv", "fname,labels,is_valid", "{id},{label},{split}", train="False", val="True", test=None
        ),
        ALL[:2],
    ),
    "train_images and train.csv": (
        lambda f: (
            f.images("{split}_images/{id}.png", val=None)
            .table("train.csv", "id_code,diagnosis", "{id},{label}", **TRAIN)
            .table("test.csv", "id_code", "{id}", train=None, val=None)
        ),
        ["train"],
        "in test_images/",
    ),
    "a table for each split": (
        lambda f: each_split(f.images(FLAT), "{}Labels.tsv", "image\tclass", "{id}\t{label}"),
        ALL,
    ),
    "metadata.csv": (
        lambda f: each_split(f.images("{split}/{id}.jpg"), "{}/metadata.csv", "file_name,label", "{id}.jpg,{label}"),
        ALL,
    ),
    "metadata.jsonl": (lambda f: each_split(f.images("{split}/{id}.jpg"), "{}/metadata.jsonl", "", JSON_ROW), ALL),
    "a column of splits": (
        lambda f: f.images("{id}.jpg").table("a.csv", ",Split,Label,File", "{n},{split},{label},{id}.jpg", val="valid"),
        ALL,
    ),
    "one table, split folders": (
        lambda f: f.images("{split}/{id}.jpg").table("a.csv", "id,breed", "{id},{label}"),
        ALL,
    ),
    "German Excel": (
        lambda f: flat(f, "Liste.csv", "sep=;\r\nMeine Fotos\r\nBild;Tier", "images\\{id}.JPG;{label}", "cp1252"),
        ["train"],
    ),
    "UTF-16 with a total": (
        lambda f: flat(f, "labels.txt", "ID\tLabel", "{id}\t{label}", "utf-16", "Total\t4"),
        ["train"],
        "'Total'",
    ),
    "a workbook": (
        lambda f: f.images(FLAT).workbook("Fotos.xlsx", "id,label,split", "{id},{label},{split}").write("~$Fotos.xlsx"),
        ALL,
        "~$Fotos.xlsx",
    ),
    "folders and a manifest": (
        lambda f: f.images(NESTED).table("manifest.csv", "path,bytes,source", NESTED + ",9{id},camera"),
        ALL,
        "manifest.csv",
    ),
    "folders and a list of classes": (
        lambda f: f.images(NESTED).write("labels.csv", "label,Latin\ncat,Felis\ndög,Canis").write("labels.txt", "cat"),
        ALL,
        "labels.csv",
    ),
    "folders and notes on the test images": (
        lambda f: (
            f.images(NESTED, test=None)
            .images("test/{id}.jpg", train=None, val=None)
            .table("test.csv", "image,sex,age", "{id},{cat},{n}", train=None, val=None)
        ),
        ALL[:2],
        "4 image(s) in test/",
    ),
    "one-hot beside patients": (
        lambda f: flat(f, "truth.csv", "image,patient_id,cat,dög", "{id},p{n},{cat},{dog}"),
        ["train"],
    ),
    "no header": (lambda f: flat(f, "train.txt", "", "images/{id}.jpg {label}"), ["train"]),
    "zeros dropped": (lambda f: flat(f, "labels.csv", "id|label", "{n}|{label}"), ["train"]),
    "another computer's paths": (lambda f: flat(f, "a.csv", "path,label", "C:\\me\\pics\\{id}.png,{label}"), ["train"]),
    "one-hot": (lambda f: flat(f, "truth.csv", "image,cat,dög", "{id},{cat}.0,{dog}.0"), ["train"]),
    "JSON object": (
        lambda f: f.images(FLAT, **TRAIN).write("labels.json", json.dumps({s["id"]: s["label"] for s in SAMPLES[:4]})),
        ["train"],
    ),
    "a row with no label": (
        lambda f: flat(f.write("images/9.jpg"), "labels.csv", "id,label", "{id},{label}", footer="9,#N/A"),
        ["train"],
        "1 image(s) in images/ with no label",
    ),
    "columns chosen": (
        lambda f: flat(f, "a.csv", "shot,kind,age", "{id},{label},{n}"),
        ["train"],
        "",
        {"label_column": "kind"},
    ),
    "numbered batches": (
        lambda f: f.images("batch{cat}/{id}.jpg").workbook("labels.xlsx", "id,dx,set", "{id},{label},{split}"),
        ALL,
    ),
    "days, table chosen": (
        lambda f: f.images("day_{n}/{id}.jpg", **TRAIN).table("a.csv", "id,dx", "{id},{label}", **TRAIN),
        ["train"],
        "",
        {"labels": "a.csv"},
    ),
}

REFUSED = {
    "val and valid": (lambda f: f.images(NESTED).folders("valid/cat"), r"val and valid.*task\.splits\.val="),
    "train and test with no labels": (lambda f: f.folders("train", "test"), "train has no images in class folders"),
    "train, split or class": (
        lambda f: f.folders("car/x", "bus/x", "train/x", "train/y"),
        r"one class beside bus, car.*task\.splits\.train=\.",
    ),
    "images and masks": (lambda f: f.folders("images", "masks"), "do not look like classes"),
    "a dataset beside examples": (
        lambda f: f.images("Plants/Plants/" + NESTED).folders("test/test"),
        "Plants/Plants holds train/ and class folders",
    ),
    "a dataset in two sizes": (lambda f: f.images("big/" + NESTED).images("small/" + NESTED), r"Point task\.root"),
    "data beside figures": (lambda f: f.images("data/{label}/{id}.jpg").folders("figures"), "do not look like classes"),
    "val with no labels": (lambda f: f.images(NESTED, **TRAIN).folders("val/images"), "val has no images in class"),
    "thousands": (lambda f: flat(f, "a.csv", "id;label", "{id};1 20{cat}"), "one class or several"),
    "no images": (lambda f: f.write("a/1.dcm"), r"1 \.dcm file"),
    "days": (
        lambda f: f.images("day_{n}/{id}.jpg", **TRAIN).table("a.csv", "id,dx", "{id},{label}", **TRAIN),
        r"task\.labels=a\.csv or task\.labels=folders",
    ),
    "patients are no labels": (lambda f: flat(f, "a.csv", "id,patient_id", "{id},p{cat}"), "no column of labels"),
    "two patients": (
        lambda f: flat(f, "a.csv", "id,label,patient", "{id},{label},p{n}", footer="000,cat,p9"),
        "line 6 gives images/000.jpg a second patient",
    ),
    "other images' table": (lambda f: flat(f, "labels.csv", "id,label", "x{id},{label}"), "names none of the 4 images"),
    "garbled names": (lambda f: flat(f, "labels.csv", "id,label", "кот{id},cat", "cp1251"), "encoding"),
    "which column": (
        lambda f: flat(f, "a.csv", "id,kind,age", "{id},{label},{n}"),
        r"task\.label_column, from: kind, age",
    ),
    "two columns of names": (
        lambda f: f.write("1.png").write("2.png").write("3.png").write("a.csv", "id,Nr,label\n1,2,a\n2,3,b\n3,1,a"),
        r"task\.image_column=Nr",
    ),
    "a running id beside the names": (
        lambda f: f.images("{n}{n}.jpg", **TRAIN).table("a.csv", "id,Bild,label", "{n},{n}{n},{label}", **TRAIN),
        r"task\.image_column=Bild",
    ),
    "an id that names nothing": (
        lambda f: flat(f, "a.csv", "id,Bild,label", "p{n},{id}.jpg,{label}"),
        r"task\.image_column=Bild",
    ),
    "three columns and no header": (lambda f: flat(f, "a.csv", "", "{id}.jpg,64,{label}"), "Give it a header row"),
    "two labels by a slip": (
        lambda f: flat(f, "labels.csv", "id,label", "{id},{label}", footer="000,dög"),
        r"line 6 and labels\.csv, line 2",
    ),
    "Cat and cat": (
        lambda f: flat(f.write("images/9.jpg"), "a.csv", "id,label", "{id},{label}", footer="9,Cat"),
        "'Cat' and 'cat'",
    ),
    "one name, two files": (
        lambda f: flat(f.write("images/000.png"), "a.csv", "id,label", "{id},{label}"),
        r"could be images/000\.jpg or",
    ),
    "in train and in val": (
        lambda f: flat(f, "train.csv", "id,label", "{id},{label}").write("val.csv", "id,label\n000,cat"),
        "different splits",
    ),
    "numbered splits": (lambda f: flat(f, "a.csv", "id,label,split", "{id},{label},{cat}"), r"task\.splits\.train"),
    "measurements": (lambda f: flat(f, "a.csv", "id,weight", "{id},{n}.5"), "no column named label"),
    "a tick missing": (
        lambda f: flat(f, "truth.csv", "id,a,b", "{id},{cat},{dog}", footer="001,,1"),
        "line 6: a is ''",
    ),
    "an open quote": (
        lambda f: flat(f, "labels.csv", "id,label", "{id},{label}", footer='9,"cat'),
        "quote is not closed",
    ),
    "one class or two": (
        lambda f: flat(f.write("images/9.jpg"), "a.csv", "id,label", "{id},{label}", footer="9,cat dög"),
        r"task\.label_separator=space",
    ),
}


@pytest.mark.parametrize("name", READ)
def test_layouts_give_the_clean_ones_classes_and_splits(tmp_path, name):
    make, splits, left_out, keys = (*READ[name], *("", {})[len(READ[name]) - 2 :])
    make(Folder(tmp_path))
    layout = read_layout(tmp_path, LayoutKeys(**keys))
    assert {split: len(images) for split, images in layout.labels.items()} == dict.fromkeys(splits, 4)
    for split, images in layout.labels.items():
        for key, (label,) in images.items():
            assert (tmp_path / key).read_text(encoding="utf-8") == f"{split} {label}"
    assert (left_out or "nothing") in str(layout.left_out)


@pytest.mark.parametrize("name", REFUSED)
def test_layouts_that_are_open_to_doubt_name_the_cause(tmp_path, name):
    make, message = REFUSED[name]
    make(Folder(tmp_path))
    with pytest.raises(InputError, match=message):
        read_layout(tmp_path, LayoutKeys())


@pytest.mark.parametrize(
    ("folders", "choice"),
    [
        (["bus", "car", "train"], None),
        (["bus/images", "car/images", "train/images"], None),
        (["invalid", "valid"], None),
        (["a", "b", "c", "d", "test", "train"], None),
        (["bus/x", "car/x", "train/x", "train/y"], "."),
    ],
)
def test_a_class_may_have_a_splits_name(tmp_path, folders, choice):
    Folder(tmp_path).folders(*folders)
    labels = read_layout(tmp_path, LayoutKeys(splits=SplitChoice(choice))).labels
    assert labels == {"train": {f"{name}/{n}.png": (name.split("/")[0],) for name in folders for n in (1, 2)}}


def test_classes_that_may_lie_a_level_deeper_are_pointed_out(tmp_path, caplog):
    Folder(tmp_path).folders("colour/cat", "colour/dog", "grey/cat", "grey/fox")
    read_layout(tmp_path, LayoutKeys())
    assert not caplog.text
    (tmp_path / "grey/fox").rename(tmp_path / "grey/dog")
    read_layout(tmp_path, LayoutKeys())
    assert "holds the same folders (cat, dog)" in caplog.text


def test_an_early_run_keeps_the_link_that_it_took_for_a_class(tmp_path):
    Folder(tmp_path).folders("cat", "dog").link("best", "dog")


def test_a_latin_1_class_name_is_spelt_out(tmp_path):
    Folder(tmp_path).folders(os.fsdecode(b"caf\xe9"), "tea")
    assert set(read_layout(tmp_path, LayoutKeys()).labels["train"].values()) == {("caf\\xe9",), ("tea",)}


@pytest.mark.parametrize(
    ("name", "content", "keys"),
    [
        ("a.csv", "id,labels\na,cat;dog\nb,dog\nc,cat;fox", {}),
        ("a.csv", "id;labels\na;dog | cat\nb;dog\nc;cat|fox", {}),
        ("a.csv", 'id,label\na,"cat, dog"\nb,dog\nc,"fox,cat"', {"label_separator": "comma"}),
        ("a.csv", "image_name,tags\na,cat dog\nb,dog\nc,cat fox", {}),
        ("a.csv", "id,label\na,\"['cat', 'dog']\"\nb,['dog']\nc,\"['cat', 'fox']\"", {}),
        ("a.csv", "id,label\na,cat\nc,cat\na,dog\nb,dog\nc,fox", {}),
        ("a.csv", "id,cat,dog,fox\na,1,1,0\nb,0,1,0\nc,TRUE,FALSE,TRUE", {}),
        ("a.csv", "id,cat,dog,fox,Notes\na,x,x,\nb,,x,,blurred\nc,x,,1.000e+00\nTotal,2,2,1", {}),
        ("a.csv", "id,age,cat,dog,fox\na,3,1,1,0\nb,4,0,1,0\nc,5,1,0,1", {"label_column": "cat,dog,fox"}),
        (
            "a.json",
            json.dumps([{"id": key, "labels": labels} for key, labels in SETS.items()]),
            {"labels": "a.json"},
        ),
    ],
)
def test_several_labels_per_image(tmp_path, name, content, keys):
    Folder(tmp_path).write("a.png").write("b.png").write("c.png").write(name, content)
    assert read_layout(tmp_path, LayoutKeys(**keys)).labels == {"train": SETS}


def test_names_with_spaces_and_commas_stay_whole(tmp_path):
    Folder(tmp_path).write("007.png").write("7.png").write("8.png")
    (tmp_path / "a.csv").write_text('id,label\n7,big cat\n007,"tench, Tinca tinca"\n8,cat')
    expected = {"007.png": ("tench, Tinca tinca",), "7.png": ("big cat",), "8.png": ("cat",)}
    assert read_layout(tmp_path, LayoutKeys()).labels == {"train": expected}


DAYS = "day{n}/{id}.jpg"
FAILING_TABLES = {
    "a workbook's classes": (lambda f: f.workbook("a.xlsx", "id,label", "{id},{label}"), "different classes"),
    "other headings": (lambda f: f.table("a.csv", "Bild;Tier", "{id}.jpg;{label}"), "different classes"),
    "a damaged workbook": (lambda f: f.write("a.xlsx", "PK\x03\x04"), "not a readable workbook"),
    "an open quote": (lambda f: f.table("a.csv", "id,label", "{id},{label}", footer='9,"a'), "quote is not closed"),
    "which column": (lambda f: f.table("a.csv", "file,batch,kind", "{id},day{n},{label}"), "from: batch, kind"),
    "other names": (lambda f: f.table("labels.csv", "id,label", "x{id},{label}"), "names none"),
    "other names and headings": (lambda f: f.table("a.csv", "Bild,Tier", "x{id}.jpg,{label}"), "names none"),
    "no labels filled in": (lambda f: f.table("a.csv", "id,label,age", "{id},,{n}"), "gives no image a label"),
    "slips": (lambda f: f.table("a.csv", "id,label", "{id},{label}", footer="000,Cat"), "different labels"),
    "broken JSON": (lambda f: f.write("labels.json", '{"000": "cat",'), "not valid JSON"),
    "Parquet": (lambda f: f.write("metadata.parquet", "PAR1\0\0\x15\x04"), "not text"),
}


@pytest.mark.parametrize("name", FAILING_TABLES)
def test_folders_are_not_classes_because_a_table_failed(tmp_path, name):
    make, cause = FAILING_TABLES[name]
    make(Folder(tmp_path).images(DAYS))
    with pytest.raises(InputError, match=rf"{cause}.*task\.labels=folders"):
        read_layout(tmp_path, LayoutKeys())
    labels = read_layout(tmp_path, LayoutKeys(labels="folders")).labels["train"]
    assert set(labels.values()) == {(f"day{n}",) for n in range(4)}


@pytest.mark.parametrize("rows", [4, 400])
@pytest.mark.parametrize(
    ("encoding", "classes"),
    [
        ("cp1251", ["кошка", "собака"]),
        ("gbk", ["猫咪", "小狗"]),
        ("gbk", ["正常", "异常"]),
        ("cp1250", ["kočka", "pes"]),
        ("cp1250", ["hruška", "třešeň"]),
        ("cp932", ["正常", "異常"]),
        ("cp1252", ["Größe", "Tür"]),
    ],
)
def test_classes_in_excels_code_pages(tmp_path, encoding, classes, rows):
    folder, labels = Folder(tmp_path), {f"IMG_{n:04}.jpg": (classes[n % 2],) for n in range(rows)}
    for name in labels:
        folder.write(name)
    folder.write("a.csv", "image;label\r\n" + "".join(f"{k};{label}\r\n" for k, (label,) in labels.items()), encoding)
    assert read_layout(tmp_path, LayoutKeys()).labels == {"train": labels}


def test_classes_that_two_code_pages_fit_are_refused(tmp_path):
    Folder(tmp_path).write("a.jpg").write("b.jpg").write("a.csv", "image,label\na,niño\nb,gato", "cp1252")
    with pytest.raises(InputError, match=r"'niño'.*'nińo'.*UTF-8"):
        read_layout(tmp_path, LayoutKeys())


PATIENTS = {sample["id"]: f"p{sample['n']}" for sample in SAMPLES}


@pytest.mark.parametrize(
    ("images", "header", "row", "keys"),
    [
        *(
            (FLAT, f"image,label,{heading}", "{id},{label},P{n}", {})
            for heading in ("patient_id", "Subject", "Case No", "StudyInstanceUID", "lesion_id", "site", "animal-ID")
        ),
        (FLAT, "image,site,lesion_id,PatientID,label", "{id},{cat},{id},p{n},{label}", {}),
        (FLAT, "image,patient,study,label", "{id},anonymous,p{n},{label}", {}),
        (FLAT, "image,patient,Station,label", "{id},{id},p{n},{label}", {"group_column": "station"}),
        (NESTED, "image,patient,label", "{id},p{n},{label}", {}),
        (NESTED, "image,patient", "{id},p{n}", {}),
        (NESTED, "image,ward", "{id},p{n}", {"group_column": "ward"}),
        (NESTED, "image,patient,sex", "{id},p{n},{cat}", {"labels": "folders"}),
    ],
)
def test_a_table_gives_each_image_its_group(tmp_path, images, header, row, keys):
    Folder(tmp_path).images(images).table("a.csv", header, row)
    layout = read_layout(tmp_path, LayoutKeys(**keys))
    assert {key[-7:-4]: group for key, group in layout.groups.items()} == PATIENTS
    assert {label for (label,) in layout.labels["train"].values()} == set(CLASSES)
    assert "grouped by" in layout.origin


def test_groups_can_be_turned_off_and_must_exist_if_named(tmp_path):
    flat(Folder(tmp_path), "a.csv", "image,patient,label", "{id},{n},{label}")
    assert read_layout(tmp_path, LayoutKeys(group_column="none")).groups == {}
    with pytest.raises(InputError, match=r"task\.group_column.*'ward'"):
        read_layout(tmp_path, LayoutKeys(group_column="ward"))


def test_a_column_of_classes_is_no_group(tmp_path):
    flat(Folder(tmp_path), "a.csv", "image,lesion", "{id},{label}")
    assert read_layout(tmp_path, LayoutKeys()).groups == {}


@pytest.mark.parametrize("seed", range(5))
def test_groups_in_tables_of_their_own_follow_images_that_are_numbered_alike(tmp_path, seed):
    rng, folder, expected = random.Random(seed), Folder(tmp_path), {}
    folder.write("labels.csv", "id,label\n" + "".join(f"{n},{CLASSES[n % 2]}\n" for n in range(20)))
    for split in ("train", "test"):
        cells = {n: rng.choice(["", "NA", "7", "7.0", "8", "a1", "A1"]) for n in rng.sample(range(20), 20)}
        folder.write(f"{split}_info.csv", "image,patient\n" + "".join(f"{n},{cell}\n" for n, cell in cells.items()))
        for n, cell in cells.items():
            folder.write(f"{split}/{n}.jpg")
            if cell not in ("", "NA"):
                expected[f"{split}/{n}.jpg"] = {"7.0": "7", "A1": "a1"}.get(cell, cell)
    assert read_layout(tmp_path, LayoutKeys()).groups == expected
