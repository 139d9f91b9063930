import csv
import random

import openpyxl
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from data.formats.tables import read_sheet, read_table
from data.formats.text import encoding_advice, read_json, read_text
from engines.errors import InputError


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (tmp_path / "t.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / "t.csv"

    return save


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
@pytest.mark.parametrize(
    "word", ["café", "Müller", "rød", "niño", "Größe", "São João", "it’s", "5°", "[°]", "m²", "~{ab~}"]
)
def test_short_western_files_read_exactly(saved, caplog, encoding, word):
    text = f"id,label\r\n1,{word}\r\n"
    assert read_text(saved(text.encode(encoding))) == text
    assert ("garbled" in caplog.text) == (encoding == "cp1252" and not word.isascii())


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\x1a\ufeff")))
@example("BMé,1")
def test_any_utf_8_reads_exactly(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes(text.encode())
    assert read_text(path) == text


def test_an_accent_far_into_a_file_counts(saved):
    text = "a.jpg,cat\n" * 50_000 + "b.jpg,café\n"
    assert read_text(saved(text.encode("cp1252"))) == read_text(saved(text)) == text


@pytest.mark.parametrize("words", ["左の海馬", "正常 異常", "自動車 建物 地面"])
def test_shift_jis_is_read(saved, words):
    text = "id,label\r\n" + "".join(f"img_{n:03}.jpg,{word}\r\n" for n, word in enumerate(words.split() * 9))
    assert read_text(saved(text.encode("cp932"))) == text


@pytest.mark.parametrize(
    ("word", "encoding"), [("猫", "cp932"), ("りんご", "cp932"), ("苹果", "gbk"), ("кошка", "cp1251")]
)
def test_a_guessed_encoding_is_never_silent(saved, caplog, word, encoding):
    path = saved(f"id,label\n1,{word}\n".encode(encoding))
    read = read_text(path).split(",")[-1].strip()
    assert f"gives '{read}'" in caplog.text and "UTF-8" in encoding_advice(path)
    assert encoding_advice(saved(word)) == ""


@pytest.mark.parametrize(("content", "message"), [(b"\x89PNG\r\n\x1a\n\0\0\0", "not text"), (b"[" * 10**5, "deeply")])
def test_what_is_not_json_is_named(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_json(saved(content))


@pytest.mark.parametrize("seed", range(20))
def test_what_the_csv_module_writes_comes_back(tmp_path, seed):
    rng = random.Random(seed)
    words = ["007", "a, b", "x;y", 'say "hi"', "1,5", "p|q", "two\nlines", "#1.jpg", "1 2"]
    rows = [[rng.choice(words) for _ in range(3)] for _ in range(rng.randint(1, 9))]
    with (tmp_path / "t.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=rng.choice(",;\t|")).writerows([["My list, 2024"], [], ["A", "b", "C c"], *rows])
    assert [list(cells.values()) for _, cells in read_table(tmp_path / "t.csv", ["a", "b"], ["c_c"])] == rows


@pytest.mark.parametrize(
    "content",
    [
        "a b,2600000.5,-3",
        '"a b"  2600000.5   -3',
        '"a b" 2600000,5 -3',
        "sep=;\r\na b;2.600.000,5;\N{MINUS SIGN}3\r\n;;\r\n",
        "a b\t2 600 000,5\t-3°",
        'a b,"2,600,000.5",-3',
        "# name, x, y\n#note\na b|2'600'000.5|-3",
    ],
)
def test_rows_and_numbers_without_a_header(saved, content):
    sheet = read_sheet(saved(content))
    ((_, (name, *cells), _),) = sheet.body()
    assert (name, [sheet.number(cell) for cell in cells]) == ("a b", [2600000.5, -3])


def test_single_quotes_when_asked_for(saved):
    assert read_sheet(saved("'a b' 1,5 2,5 'c, d'"), quote="'").rows == [(1, ["a b", "1,5", "2,5", "c, d"], False)]


def test_a_comment_is_split_on_its_own(saved):
    assert read_sheet(saved("# id, x\n\na\t1\n")).rows == [(1, ["id", "x"], True), (3, ["a", "1"], False)]


@pytest.mark.parametrize(
    ("content", "value"),
    [("1,234;2,5", 1.234), ("1,234;2", 1.234), ("1.234,2", 1.234), ("1.234.567;2", 1234567), ("0,234;2.5", 0.234)]
    + [(content, None) for content in ("1.234;2,5", "1,234;2.5", '"1,234",2', "1.23.4;2", "1_0;2", "nan;2", ";2")],
)
def test_a_number_that_could_be_two_is_refused(saved, content, value):
    sheet = read_sheet(saved(content))
    if value is None:
        with pytest.raises(ValueError, match=r"thousands|not a number"):
            sheet.number(sheet.rows[0].cells[0])
    else:
        assert sheet.number(sheet.rows[0].cells[0]) == value


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('a,b\n1,"x\n2,y\n', "line 2: a quote is not closed"),
        ("a,b\n1,2,3\n", "line 2 has more cells"),
        ("a,b,a\n", "two columns named a"),
        ("1,2\n", "no header row"),
        ("", "no header row"),
    ],
)
def test_bad_tables_name_the_cause(saved, content, message):
    with pytest.raises(InputError, match=message):
        read_table(saved(content), ["a", "b"])


def test_a_workbook_reads_as_it_is_shown(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    old, sheet = book.create_sheet("old"), book.create_sheet("scans")
    old.append(["patient", "file"])
    old.sheet_state = "hidden"
    for row in [[], [None, "Scans"], [None, "Patient", "File", "mm"], [None, 7, "007 ", 1.5], [None, None, "кот", 2.0]]:
        sheet.append(row)
    sheet.merge_cells("B4:B5")
    book.save(tmp_path / "t.xlsx")
    assert read_table(tmp_path / "t.xlsx", ["patient", "file"], ["mm"]) == [
        (4, {"patient": "7", "file": "007", "mm": "1.5"}),
        (5, {"patient": "7", "file": "кот", "mm": "2"}),
    ]
    with pytest.raises(InputError, match="unpacks to over"):
        read_sheet(tmp_path / "t.xlsx", max_bytes=(tmp_path / "t.xlsx").stat().st_size)
    old.sheet_state = "visible"
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match="on the sheets old, scans"):
        read_table(tmp_path / "t.xlsx", ["patient", "file"])
