import pytest

import zeropoint as zp
from zeropoint.tools.labels import Labels

ANIMALS = {0: "cat", 1: "sea lion", 2: "émeu"}


@pytest.fixture
def read(tmp_path):
    def read(content, name="labels.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Labels.read(tmp_path / name)

    return read


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\némeu",
        "\ufeffcat\r\nsea lion\r\némeu\r\n\r\n",
        "cat\rsea lion\rémeu\r",
        "\n cat \n\nsea lion\t\n\némeu\n",
        "0 cat\n1  sea lion\n2\témeu\n",
        "\ufeff0:cat\r\n1: sea lion\r\n2: émeu\r\n",
        '2,émeu\n0,cat\n1,"sea lion"\n',
        "1. cat\n2. sea lion\n3. émeu\n",
        "0: 'cat',\n1: 'sea lion',\n2: 'émeu'\n",
        "{0: 'cat',\n 1: 'sea lion',\n 2: 'émeu'}\n",
        '"index","name"\n"0","cat"\n"1","sea lion"\n"2","émeu"\n',
        "id;name;\n0;cat;\n1;sea lion;\n;;\n2;émeu;\n",
        "cat\nsea lion\némeu\n\nand 255 marks pixels\nto ignore.\n",
        "background\ncat\nsea lion\némeu\n",
    ],
)
def test_text_as_people_save_it(read, text):
    assert read(text).fitted(3) == ANIMALS


@pytest.mark.parametrize(
    "text",
    [
        '["cat", "sea lion", "émeu"]',
        '{"1": "sea lion", "0": "cat", "2": "émeu"}',
        '{"id2label": {"0": "cat", "1": ["sea", "lion"], "2": "émeu"}, "size": 3}',
    ],
)
def test_json(read, text):
    assert read(text, "labels.json").fitted(3) == ANIMALS


@pytest.mark.parametrize(
    "text",
    [
        "cat\nsea lion\némeu",
        "???\ncat\nsea lion\némeu",
        "0 __background__\n1 cat\n2 sea lion\n3 émeu",
        "1 cat\n2 sea lion\n3 émeu",
        "cat\r\r\nsea lion\r\r\némeu\r\r\n",
    ],
)
def test_a_detector_counts_from_the_first_object(read, text):
    assert read(text).of_objects() == ANIMALS


def test_indices_may_have_gaps(read):
    assert read("0 person\n12 stop sign\n").fitted(20) == {0: "person", 12: "stop sign"}


@pytest.mark.parametrize("names", [["20 km/h", "30 km/h"], ["0", "1"], ["1 euro", "1 dollar"]])
def test_numbers_in_names_are_not_indices(read, names):
    assert read("\n".join(names)).fitted(2) == dict(enumerate(names))


def test_imagenet_s_list_fits_a_model_with_a_background_class(read):
    names = read("\n".join(f"class {i}" for i in range(1000))).fitted(1001)
    assert (names[0], names[1], names[1000]) == ("background", "class 0", "class 999")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("cat\ndog\n", "has 2 labels, but the model has 3 classes"),
        ("name\ncat\ndog\nemu\n", "has 4 labels"),
        ("0 cat\n7 dog\n", "labels up to index 7"),
        ("cat\ndog\nemu".encode("utf-16"), "not UTF-8"),
        ("\n\n", "holds no labels"),
    ],
)
def test_what_would_misname_classes_is_refused(read, content, message):
    with pytest.raises(zp.Error, match=message):
        read(content).fitted(3)
