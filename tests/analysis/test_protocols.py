import json

import numpy as np
import pytest
import torch
from sklearn.neighbors import KNeighborsClassifier

from modeling_locality import LocalityViTModel
from modeling_locality.analysis.protocols.hummingbird import patch_histograms, retrieve
from modeling_locality.analysis.protocols.lost import discover, read_boxes
from modeling_locality.analysis.protocols.pooled import knn_scores
from modeling_locality.core.errors import UserError
from tests.support.files import class_folders, mask_folders, read_json, write_image
from tests.support.models import save, scramble, tiny_config


@pytest.fixture
def backbone(tmp_path):
    """With no positions and nearly no mixing, a patch's features follow its colour."""
    config = tiny_config(position_embedding_type="none", pooling="mean")
    return save(scramble(LocalityViTModel(config), 0.005), tmp_path / "model")


def evaluate(cli, tmp_path, *arguments):
    cli("evaluate", *arguments, "--output_dir", tmp_path / "out")
    return read_json(tmp_path / "out/results.json")


def test_knn_is_scikit_learns():
    features, labels, queries = torch.randn(300, 8), torch.randint(5, (300,)), torch.randn(400, 8)
    oracle = KNeighborsClassifier(20, metric="cosine", weights=lambda distance: np.exp((1 - distance) / 0.07))
    expected = oracle.fit(features, labels).predict(queries)
    with torch.autocast("cpu"):  # as under the Trainer
        assert knn_scores((features, labels), queries, 5).argmax(1).tolist() == expected.tolist()


@pytest.mark.parametrize("protocol", ["knn", "linear"])
def test_frozen_features_separate_colours(cli, tmp_path, backbone, protocol):
    results = evaluate(cli, tmp_path, backbone, "--data", class_folders(tmp_path / "data"), "--protocol", protocol)
    assert (results["accuracy"], results["samples"], results["train_samples"]) == (1, 21, 24)


def test_histograms_leave_ignored_pixels_out():
    mask = torch.tensor([[0, 1, 2, 2], [1, -100, 2, -100]], dtype=torch.int16)
    assert patch_histograms(mask, (1, 2), 3).tolist() == [[1, 2, 0], [0, 0, 3]]


def test_retrieval_by_hand():
    keys = torch.tensor([[1, 0], [0.98, (1 - 0.98**2) ** 0.5]])
    mixed = retrieve(keys, torch.eye(2), keys[:1])
    assert mixed[0].tolist() == pytest.approx([0.731059, 0.268941], abs=1e-4)  # softmax([1, 0.98] / 0.02)


def test_hummingbird_segments_colours_within_its_memory(cli, tmp_path, backbone):
    data = mask_folders(tmp_path / "data")
    results = evaluate(
        cli, tmp_path, backbone, "--data", data, "--protocol", "hummingbird", "--memory_size", 500, "--input_size", 48
    )
    assert results["mean_iou"] > 0.8
    assert results["memory_patches"] == 500


def test_lost_takes_the_seeds_connected_part():
    objects = torch.zeros(6, 8)
    objects[1:3, 2:5] = objects[5, 7] = 1
    features = torch.stack([objects.flatten(), 1 - objects.flatten()], dim=1)
    assert discover(features @ features.T - 0.5, (6, 8)) == (2, 1, 5, 3)


def test_lost_finds_planted_objects(cli, tmp_path, backbone):
    images, annotations = [], []
    for index in range(10):
        photo = np.full((32, 48, 3), (10, 30, 240), np.uint8)
        photo[8:20, (left := 4 * (index % 8)) : left + 16] = (250, 200, 0)
        write_image(tmp_path / f"data/images/{index}.png", photo)
        images.append({"id": index, "file_name": f"{index}.png"})
        # The last two boxes are somewhere else.
        annotations.append({"image_id": index, "bbox": [left, 8, 16, 12] if index < 8 else [0, 24, 8, 8]})
    (tmp_path / "data/boxes.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    command = (backbone, "--data", tmp_path / "data", "--protocol", "lost")
    assert evaluate(cli, tmp_path, *command, "--layer", 1, "--offset", "-0.2")["corloc"] == 0.8
    tuned = evaluate(cli, tmp_path, *command)
    assert (tuned["samples"], tuned["tuning_samples"]) == (8, 2)
    assert tuned["corloc"] >= 0.75


def test_a_backbone_has_no_accuracy_of_its_own(cli, backbone):
    assert "--protocol" in cli("evaluate", backbone, "--data", "demo:digits", status=2)


def test_a_coco_file_without_file_names_is_refused(tmp_path):
    path = tmp_path / "boxes.json"
    path.write_text('{"images": [{"id": 1, "file_name": null}], "annotations": []}')
    with pytest.raises(UserError, match="is not in COCO's format"):
        read_boxes(path)
