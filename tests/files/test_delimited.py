"""Text tables read alike however they were saved, or say what is ambiguous."""

import bz2
import csv
import gzip
import io
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import delm
from delm.files.readers import delimited

HEADER = ["size", "price", "town", "sold", "label"]
ROWS = [
    [1.5, 1200, "Århus", "2021-03-04", "yes"],
    [-0.25, 35, "Le Mans, West", "2020-12-31", "no"],
    [None, 1234567, None, None, "yes"],
    [40.0, 7, "Århus", "1999-01-02", "no"],
]


def text(
    delimiter=",", end="\n", missing="", number=str, date="%Y-%m-%d", header=HEADER, **options
):
    output = io.StringIO()
    writer = csv.writer(output, delimiter=delimiter, lineterminator=end, **options)
    writer.writerows([header] * bool(header))
    for size, price, town, sold, label in ROWS:
        sold = sold and pd.Timestamp(sold).strftime(date)
        writer.writerow(
            [cell or missing for cell in (size and number(size), number(price), town, sold, label)]
        )
    return output.getvalue()


def european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        (tmp_path / "in.dat").write_bytes(content.encode() if isinstance(content, str) else content)
        delm.convert(tmp_path / "in.dat", tmp_path / "out", overwrite=True, **options)
        X, y = delm.open_dataset(tmp_path / "out")
        return X.compute(), y if y is None else y.compute()

    return read


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 150)


SAVED = {
    "clean": text(),
    "semicolons": text(";", number=european),
    "tabs": text("\t"),
    "bars": text("|"),
    "mark": text().encode("utf-8-sig"),
    "utf-16": text("\t", "\r\n").encode("utf-16"),
    "utf-16 unmarked": text().encode("utf-16-be"),
    "windows": text(end="\r\n"),
    "old mac": text(end="\r"),
    "decomposed": text().replace("Å", "A\u030a"),
    "spaces": text().replace(",", ", ").replace(",  West", ", West"),
    "blank lines": "\n" + text(end="\n\n") + ",,,,\n  \n",
    "title": "Sales, 2021\nExported by hand\n\n" + text(),
    "padded title": "Sales,,,,\n,,,,\n" + text(),
    "comments": "# a, b\n" + text() + "# the end\n",
    "sep line": "sep=;\n" + text(";"),
    "last delimiter": text().replace("\n", ",\n"),
    "no last line end": text().rstrip(),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "question marks": text(missing="?"),
    "NA": text(missing="NA"),
    "thousands": text(number="{:,}".format),
    "money": text(number=lambda n: f"${n:,}" if n > 0 else f"(${-n})"),
    "exponents": text(number="{:.8E}".format),
    "day first": text(date="%d/%m/%Y"),
    "month first": text(date="%m/%d/%y %I:%M %p"),
    "dotted": text(";", date="%d.%m.%Y"),
    "named month": text(date="%b %d, %Y"),
    "excel date": text(date="%d-%b-%y"),
    "totals": text() + "Total,1235809,,,\n",
    "full-width digits": text(
        number=lambda n: str(n).translate({i: i + 0xFEE0 for i in range(45, 58)})
    ),
    "spreadsheet errors": text().replace("\n,", "\n#DIV/0!,"),
    "dots and spaces": text(date="%Y. %m. %d."),
    "compact dates among others": text().replace("1999-01-02", "19990102"),
    "a date of zeros": text().replace(",,,yes", ",,0000-00-00,yes"),
    "a zone's name": text(date="%Y/%m/%d 12:00:00 AM CET"),
    "a short offset": text(date="%Y-%m-%d 00:00 GMT+1"),
    "gzip": gzip.compress(text().encode()),
    "bzip2": bz2.compress(text().encode()),
}


@pytest.mark.parametrize("form", SAVED)
@pytest.mark.filterwarnings("ignore:Skipped")
def test_however_it_was_saved(read, form):
    X, y = read(SAVED[form], target="LABEL")
    expected = pd.DataFrame(ROWS, columns=HEADER).astype({"sold": "M8[us]"})
    assert y.tolist() == expected.pop("label").tolist()
    pd.testing.assert_frame_equal(X, expected.astype({"town": X["town"].dtype}))


@pytest.mark.parametrize("encoding", ["cp1252", "cp1251", "cp932"])
def test_other_encodings_must_be_named(read, encoding):
    label = {"cp1252": "Århus", "cp1251": "Пермь", "cp932": "水曜日"}[encoding]
    content = f"a,y\n1,{label}\n2,b\n".encode(encoding)
    with pytest.raises(ValueError, match="--encoding"):
        read(content, target="y")
    assert read(content, target="y", encoding=encoding)[1][0] == label


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(
    ("last", "n_rows"),
    [
        ("Total;3.000,5;;", 2),
        ("Total;;;", 2),
        ("Total;7,5;0;no", 3),  # a column of zeros proves nothing
        ("Total;7,5;;no", None),
    ],
)
def test_a_last_row_is_dropped_only_if_it_must_be_totals(read, last, n_rows):
    content = f"firm;a;b;y\nBP;1.000,25;0;yes\nEni;2.000,25;0;no\n{last}\n"
    if n_rows is None:
        with pytest.raises(ValueError, match=r"Line 4 .* a row or the totals"):
            read(content, target="y")
    else:
        assert len(read(content, target="y")[1]) == n_rows


@pytest.mark.filterwarnings("ignore:Skipped")
def test_totals_below_a_long_file(read, monkeypatch):
    monkeypatch.setattr(delimited, "PIECE_BYTES", 4000)
    content = "firm,a,y\n" + "BP,1,no\nEni,2,ok\n" * 400
    assert len(read(content + "Total,1200,\n", target="y")[1]) == 800
    with pytest.raises(ValueError, match="a row or the totals"):
        read(content + "Total,,no\n", target="y")


def test_a_first_row_of_named_gaps_is_no_row_of_units(read):
    content = "a,b,y\nunknown,unknown,no\n" + "1,2,yes\n3,4,no\n" * 3
    assert len(read(content, target="y", na="unknown")[1]) == 7


def test_no_header(read):
    X, y = read(text(header=None), target=-1, drop=2)
    assert (list(X), y.tolist()) == (["0", "1", "3"], ["yes", "no", "yes", "no"])
    assert read("1  2.5\t3\n 4 5 6 \n")[0].to_numpy().tolist() == [[1, 2.5, 3], [4, 5, 6]]


@pytest.mark.parametrize(
    ("content", "message", "settled", "first"),
    [
        ("a;b\n1,234;1\n5,678;2\n", "--decimal", {"decimal": ","}, 1.234),
        ("a;b\n1.234;1\n5.678;2\n", "--decimal", {"decimal": ","}, 1234),
        (
            "a,b\n01/02/2024,1\n03/04/2024,2\n",
            "--date-order",
            {"date_order": "day-first"},
            pd.Timestamp("2024-02-01"),
        ),
        ("a,b\n1,1\n\n2,2\nten,3\n", "Line 5 .* 'ten' in column 'a'", {"na": "ten"}, 1),
        ("a,b\n1,1\n2,2\n3+,3\n", "--text 'a'", {"text": "a"}, "1"),
    ],
)
def test_what_is_ambiguous_is_named_with_its_flag(read, content, message, settled, first):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert read(content, **settled)[0]["a"].iloc[0] == first


def test_what_comes_late_in_a_file_still_counts(read, small_blocks):
    early = "a;b;c;d;y\n" + "1;;01/02/2020;1,500;0\n" * 50
    X, y = read(early + "2,5;word;25/02/2020;2,25;0,5\n", target="y")
    assert X.iloc[-1].tolist() == [2.5, "word", pd.Timestamp("2020-02-25"), 2.25]
    assert X.iloc[0, 2:].tolist() == [pd.Timestamp("2020-02-01"), 1.5]
    assert y[-2:].tolist() == [0, 0.5]
    with pytest.raises(ValueError, match=r"Line 52 .* 'oops'"):
        read(early + "oops;word;25/02/2020;2,25;1\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b,c\n1,2,3\n4,5,6\n7,8", "Line 4 .* has 2 fields, not 3"),
        ('a,b\n1,x\n2,y\n3,"z\n4,w\n', "never closed"),
        ('a,b\n1,"x\n2\n3,"z\n4,w\n', "A quote on line 2 .* on line 4"),
        ("a,b\n5%,1\n7%,2\n6,3\n0,4\n", "Line 4 .* '6' .* % sign"),
        ("a,b\n5,1\n7%,2\n6,3\n", "Line 3 .* '7%' .* % sign"),
        ("a,b\n" + "".join(f"{i} {'kg' if i == 9 else 'lb'},1\n" for i in range(30)), "'9 kg'"),
        ("a,b\n1,2\n3," + "x" * 9 * 2**20, "longer than the limit"),
        (gzip.compress(text().encode())[:-20], "cut short"),
        (bytes(range(256)), "no format that delm reads"),
        ('<?xml version="1"?>', "no format that delm reads"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_faults_are_refused_and_leave_nothing(read, tmp_path, content, message):
    with pytest.raises(ValueError, match=message):
        read(content)
    assert [path.name for path in tmp_path.iterdir()] == ["in.dat"]


def test_rows_without_a_target_are_counted(read):
    with pytest.warns(UserWarning, match="Left out 2 rows"):
        X, y = read("a,y\n1,3\n2,\n3,NA\n4,1\n", target="y")
    assert (X["a"].tolist(), y.tolist(), y.dtype) == ([1, 4], [3, 1], np.int64)


WORDS = st.text('ab é"\n,;', max_size=6).map(lambda word: f"w{word}w")
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)


@given(
    st.lists(st.tuples(NUMBERS | st.none(), WORDS, WORDS | st.none()), min_size=1, max_size=40),
    st.sampled_from(",;\t"),
)
def test_a_round_trip_loses_no_value(read, small_blocks, rows, delimiter):
    rows, output = [(0.5, "x", "x"), *rows], io.StringIO()
    csv.writer(output, delimiter=delimiter).writerows([("n", "s", "t"), *rows])
    with warnings.catch_warnings(action="error"):
        X, _ = read(output.getvalue(), header=True, delimiter=delimiter)
    assert list(X.astype(object).where(X.notna(), None).itertuples(index=False, name=None)) == rows


SALES = pd.DataFrame({"day": pd.date_range("2030", periods=300), "n": np.arange(300) % 7})
SALES = SALES.assign(shop=["x", "y"] * 150, y=SALES.n * 1.25 + 1)


@pytest.mark.parametrize("label", ["", "All shops", "Gesamt"])
@pytest.mark.parametrize("column", ["day", "shop"])
@pytest.mark.parametrize("form", ["csv", "xlsx"])
def test_a_last_line_of_sums_is_no_row_whatever_its_name(read, small_blocks, label, column, form):
    def saved(rows):
        getattr(rows, "to_excel" if form == "xlsx" else "to_csv")(file := io.BytesIO(), index=False)
        return file.getvalue()

    line = pd.DataFrame([{column: label, "n": SALES.n.sum(), "y": SALES.y.sum()}])
    rows = pd.concat([SALES.astype({"day": object}), line])
    with pytest.warns(UserWarning, match=r"302 .*holds totals"):
        assert read(saved(rows), target="y")[1].tolist() == SALES.y.tolist()
    rows.iloc[-1, 1] = 3  # as if it were the mean
    with pytest.raises(ValueError, match=r"a row or the totals.* --skip-line 302"):
        read(saved(rows), target="y")
    assert len(read(saved(rows), target="y", skip_lines=302)[1]) == 300


def test_a_first_row_with_a_word_is_refused_by_its_line(read):
    content = "ward,age,weight,y\nw1,refused,,1\n" + "w2,30,60,0\nw1,40,70,1\n" * 9
    with pytest.raises(ValueError, match=r"Line 2 .* 'refused'"):
        read(content, target="y")
    assert len(read(content, target="y", na="refused")[1]) == 19


@pytest.mark.parametrize("delimiter", ["\t", ","])
@pytest.mark.parametrize("second", ['"best of all', 'a 12" disc'])
def test_rows_between_two_stray_quotes_are_kept(read, delimiter, second):
    notes = ["good", '"never again', "fine", "poor", second, "good"]
    lines = [f"{note}{delimiter}{i % 2}\n" for i, note in enumerate(notes)]
    assert read("".join([f"note{delimiter}y\n", *lines]), target="y")[0].note.tolist() == notes


def test_columns_of_one_name_are_all_read_unless_it_is_the_target(read):
    content = "a,a,y,y\n" + "1,2,3,4\n" * 3
    assert list(read(content)[0]) == ["a", "a.1", "y", "y.1"]
    with pytest.raises(ValueError, match=r"--drop 'y.1'"):
        read(content, target="y")
    X, y = read(content, target="y", drop=["y.1", "a"])
    assert (X.to_numpy().tolist(), y.tolist()) == ([[2]] * 3, [3] * 3)


@pytest.mark.parametrize(
    "text",
    ["shop,y\na,1\nb,0\nc,1\nd,2\n", "x,z,y\n5,1,1\n7,2,0\n4,0,1\n0,3,2\n"],
    ids=["one number", "a zero that is no sum"],
)
def test_a_last_row_that_may_equal_the_sums_by_chance_is_not_dropped(tmp_path, text):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(ValueError, match="could be a row or the totals"):
        delm.convert(tmp_path / "rows.csv", tmp_path / "rows.zarr", target="y")
