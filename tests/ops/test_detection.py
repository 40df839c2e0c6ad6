import numpy as np
import pytest
from one_node import OneNode, Open, fixed
from onnx_text import floats

from tensmith.errors import RunError

IMAGES = Open(floats(2, 19, 9, 12), "n.hw")
REGIONS = np.array([[0, 0, 23, 17], [3.3, 2.1, 9.7, 14.2], [-6, -5, 30, 8], [5, 5, 5.4, 5.2]], np.float32)


@pytest.mark.parametrize(("mode", "samples", "shift"), [("avg", 0, "half_pixel"), ("max", 2, "output_half_pixel")])
def test_roi_align(mode, samples, shift):
    attributes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5, "coordinate_transformation_mode": shift}
    regions, images = Open(REGIONS, "r."), Open(np.array([1, 0, 1, 0]), "r")
    OneNode(
        "RoiAlign", IMAGES, regions, images, mode=mode, sampling_ratio=samples, opset=16, **attributes
    ).matches_runtime()


def test_roi_align_refuses_a_missing_image_and_an_endless_region():
    node = OneNode("RoiAlign", IMAGES, REGIONS, np.zeros(4, np.int64))
    with pytest.raises(RunError):
        node.run(x2=np.array([0, 2, 0, 0]))
    with pytest.raises(RunError):
        node.run(x1=REGIONS * np.float32(1e20))


def test_max_roi_pool():
    regions = np.column_stack([np.float32([1, 0, 1, 0]), REGIONS])
    OneNode("MaxRoiPool", IMAGES, regions, pooled_shape=[3, 2], opset=16, spatial_scale=0.5).matches_runtime()


def detections(count):
    rng = np.random.default_rng(count)
    scores = rng.integers(0, 40, (2, 3, count)).astype(np.float32) / 40  # with ties
    return {"x0": rng.random((2, count, 4), np.float32), "x1": scores}


@pytest.mark.parametrize(("centred", "most", "least"), [(0, 2**63 - 1, None), (1, 20, fixed([0.3], np.float32))])
def test_non_max_suppression(centred, most, least):
    boxes, scores = detections(150).values()
    inputs = Open(boxes, "nb."), Open(scores, "ncb"), np.array([most]), fixed([0.4], np.float32), least
    node = OneNode("NonMaxSuppression", *inputs, center_point_box=centred)
    for count in (150, 1, 0):
        node.matches_runtime(**detections(count))
    node.matches_runtime(x2=np.array([0]))
