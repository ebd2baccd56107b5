import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ccr_runtime.errors import UsageError
from ccr_train.data.labels import OTHER, UNKNOWN, default_domains, read_domain
from ccr_train.data.table import read_table

NAMES = [f"{index:03d}.jpg" for index in range(2, 8)] + ["zoë, smiling.jpg"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labels")
    (folder / "images").mkdir()
    for name in NAMES:
        (folder / "images" / name).touch()
    return folder


def read(folder, content, spec, attributes=None):
    (folder / "labels.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return by_name(read_table(folder), spec, attributes)


def by_name(table, spec, attributes=None):
    labels = read_domain(table, spec, attributes)
    names = dict(enumerate(labels.attributes)) | {OTHER: "other", UNKNOWN: None}
    return {picture.name: names[code] for picture, code in zip(table.pictures, labels.codes, strict=True)}


CELEBA = """4
Bangs Black_Hair Blond_Hair Brown_Hair Eyeglasses No_Beard 
002.jpg  1  1 -1 -1 -1  1
003.jpg -1 -1  1 -1  1 -1
004.jpg -1 -1 -1 -1 -1  1
005.jpg -1  1 -1  1 -1  1
"""  # noqa: W291


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        ("hair", ["black", "blond", "other", None]),
        ("bangs", ["with", "without", "without", "without"]),
        ("glasses", ["without", "with", "without", "without"]),
        ("beard", ["without", "with", "without", "without"]),
        ("tone=dark:black hair,fair:Blond_Hair", ["dark", "fair", "other", "dark"]),
    ],
)
def test_celeba_attribute_file(folder, spec, expected):
    assert list(read(folder, CELEBA, spec).values()) == expected


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    labels=st.lists(st.tuples(st.sampled_from(["red", "dark blond"]), st.booleans()), min_size=7, max_size=7),
    rows=st.permutations(range(7)),
    columns=st.permutations(range(4)),
    separator=st.sampled_from(",;\t|"),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    words=st.sampled_from(
        [("0", "1"), ("-1", "1"), ("FALSE", "TRUE"), ("no", "Yes"), ("0,0", "1,0"), ("", "x")]
    ),
    naming=st.sampled_from(["{}", "images/{}", "C:\\Users\\me\\images\\{}", " {} "]),
    change_case=st.sampled_from([str, str.upper, str.title]),
    title=st.sampled_from([[], [["Faces, sorted"], []], [["Exported", "2026", "", ""]]]),
    gap=st.sampled_from([[], [[]], [["", "", "", ""]]]),
)
def test_every_way_of_saving_gives_the_same_labels(
    folder,
    labels,
    rows,
    columns,
    separator,
    ending,
    quoting,
    encoding,
    words,
    naming,
    change_case,
    title,
    gap,
):
    lines = [["File name", change_case("hair"), change_case("smile"), "note"]]
    lines += [
        [naming.format(NAMES[i]), change_case(labels[i][0]), words[labels[i][1]], 'a "b"; c,\nd']
        for i in rows
    ]
    lines = [[line[column] for column in columns] for line in lines]
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator=ending, quoting=quoting)
    writer.writerows([*title, *lines[:3], *gap, *lines[3:], *gap])
    content = text.getvalue().encode(encoding)
    assert read(folder, content, "hair") == {
        n: h.replace(" ", "_") for n, (h, _) in zip(NAMES, labels, strict=True)
    }
    assert read(folder, content, "smile") == {
        name: "with" if smile else "without" for name, (_, smile) in zip(NAMES, labels, strict=True)
    }


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    st.lists(st.sampled_from([*NAMES[:3], "smile", "1", "0", "2", ",", ";", " ", "\n", '"', "\0", "é", "#"]))
)
def test_any_text_gives_labels_or_a_clear_error(folder, pieces):
    try:
        assert set(read(folder, "".join(pieces), "smile")) <= set(NAMES)
    except UsageError as error:
        assert "\n" not in str(error)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("file,smile\n002.jpg,1\n003.jpg,0\n004.jpg,yse\n", "line 4: smile is 'yse'"),
        ("file,smile\n002.jpg,1\n003.jpg,0\n004.jpg,-1\n", "both 0 and -1"),
        ("file,smile\n002.jpg,1\n002.jpg,0\n", "lines 2 and 3"),
        ("file,smile,smile\n002.jpg,1,0\n", "two different columns"),
        ("file,smile\n002.jpg,1,0\n", "line 2: 3 values under 2"),
        ('file,smile\n002.jpg,"1\n003.jpg,0\n004.jpg,1\n', "unclosed quote"),
        ("002.jpg,1\n003.jpg,0\n", "column names"),
        ("file,grin\n002.jpg,1\n", "one of: grin"),
        ("2\nsmile bangs\n002.jpg 1 1\n003.jpg 1\n", "line 4"),
        ("", "no column of picture names"),
    ],
)
def test_ambiguous_files_name_the_cause(folder, content, message):
    with pytest.raises(UsageError, match=message):
        read(folder, content, "smile")


def test_a_spreadsheet_may_drop_zeros_and_suffixes(folder):
    assert read(folder, "id;smile\n2;1\n3;0\n7;\n", "smile") == {
        "002.jpg": "with",
        "003.jpg": "without",
        "007.jpg": None,
    }


def test_stray_spellings_make_no_new_attribute(folder):
    content = "file,hair,smile\n002.jpg,red,1e+00\n003.jpg,Red.,0e+00\n004.jpg,\uff52ed,\uff11\n"
    assert set(read(folder, content, "hair").values()) == {"red"}
    assert list(read(folder, content, "smile").values()) == ["with", "without", "with"]


def test_a_running_number_is_not_taken_for_the_names(folder):
    content = ",file,smile\n2,005.jpg,1\n3,006.jpg,0\n4,007.jpg,0\n"
    assert list(read(folder, content, "smile")) == ["005.jpg", "006.jpg", "007.jpg"]


def test_a_models_attributes_keep_their_order(folder):
    content = "file,hair\n002.jpg,Black\n003.jpg,grey\n004.jpg,brown\n"
    assert list(read(folder, content, "hair", ["brown", "black"]).values()) == ["black", "other", "brown"]


def test_folders_by_attribute(tmp_path):
    for name in [
        "hair/red/a.jpg",
        "hair/grey/b.JPG",
        "smile/yes/c.png",
        "smile/no/d.png",
        "smile/no/._d.png",
    ]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "hair" / "loop").symlink_to(tmp_path)
    table = read_table(tmp_path)
    assert by_name(table, "hair") == {"a.jpg": "red", "b.JPG": "grey", "c.png": None, "d.png": None}
    assert by_name(table, "smile") == {"a.jpg": None, "b.JPG": None, "c.png": "with", "d.png": "without"}
    (tmp_path / "hair" / "loop").unlink()
    assert by_name(read_table(tmp_path / "hair"), "colour") == {"a.jpg": "red", "b.JPG": "grey"}
    with pytest.raises(UsageError, match="glasses"):
        read_domain(table, "glasses")


def test_domain_folders_are_the_default_domains(tmp_path):
    for name in ("beard/with/1.jpg", "beard/without/2.jpg", "hair/red/3.jpg"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert default_domains(read_table(tmp_path, None)) == ["hair", "beard"]
