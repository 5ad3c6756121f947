import numpy as np
import pytest

from zeropoint.tools.labels import Labels
from zeropoint.tools.pictures import Frame
from zeropoint.tools.results import Reader


def scores_by_class(height, width, classes):
    """The top quarter of the map is class 1."""
    scores = np.zeros((1, height, width, classes), np.float32)
    scores[:, : height // 4, :, 1] = 1
    return scores


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("shape", [(64, 32, 21), (32, 64, 21), (32, 32, 150), (32, 32, 32)])
def test_a_map_of_scores_in_either_layout(shape, channels_first):
    scores = scores_by_class(*shape)
    output = scores.transpose(0, 3, 1, 2) if channels_first else scores
    findings, regions = Reader().read([output], Frame(4 * shape[0], 4 * shape[1], channels_first))
    assert [(r["class"], r["share"]) for r in findings["regions"]] == [(0, 0.75), (1, 0.25)]
    np.testing.assert_array_equal(regions, scores[0, ..., 1])


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 8, 8, 1), (1, 1, 8, 8)])
@pytest.mark.parametrize("dtype", [np.int64, np.float32])
def test_a_map_of_classes_or_of_one_probability(shape, dtype):
    mask = scores_by_class(8, 8, 2)[0, ..., 1].astype(dtype)
    np.testing.assert_array_equal(Reader().read([mask.reshape(shape)], Frame(8, 8, False))[1], mask)


@pytest.mark.parametrize(
    "shape",
    [(1, 84, 8400), (1, 20, 20, 255), (1, 1, 17, 3), (1, 320, 320, 3), (4, 1)],
    ids=["YOLO rows", "YOLO grid", "keypoints", "picture", "batch of scalars"],
)
def test_other_outputs_are_not_interpreted(shape):
    assert Reader().read([np.full(shape, 0.25, np.float32)], Frame(320, 320, False)) == ({}, None)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 3, 1)], ids=["TF 1", "TF 2"])
def test_detections_in_either_order(order):
    boxes = np.float32([[[0, 0.25, 0.5, 1]] * 3])
    outputs = boxes, np.float32([[1, 0, 0]]), np.float32([[0.75, 0.25, 0.875]]), np.float32([2])
    reader = Reader(Labels("labels.txt", {0: "???", 1: "cat", 2: "dog"}))
    box = {"top": 0, "left": 0.25, "bottom": 0.5, "right": 1}
    assert reader.read([outputs[i] for i in order], None)[0] == {
        "detections": [{"class": 1, "label": "dog", "score": 0.75, "box": box}]
    }
