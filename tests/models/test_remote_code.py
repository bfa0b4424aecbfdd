"""The code that a checkpoint carries, in a process without this package."""

import ast
import re
import sys

import imagecodecs
import numpy as np
import pytest
import torch
import transformers as hf
from PIL import ExifTags, Image
from transformers.dynamic_module_utils import get_imports

from modeling_locality import LocalityImageProcessor
from tests.support.files import noise
from tests.support.models import SEGMENTER, VARIANTS, build, save, tiny, tiny_processor
from tests.support.processes import ROOT, run, run_without_package

# transformers loads its modules lazily, and some of them set variables, so the record is taken after these imports.
RECORD_STATE = """
import os, sys, torch, transformers as hf
hf.logging.disable_progress_bar()
hf.ViTModel, hf.ViTImageProcessor, hf.Trainer, hf.pipeline
hf.ImageClassificationPipeline, hf.ImageSegmentationPipeline, hf.ImageFeatureExtractionPipeline
hf.ViTModel(hf.ViTConfig(num_hidden_layers=1, hidden_size=12, intermediate_size=4))

classes = {}
for name, module in list(sys.modules.items()):
    if name.startswith("transformers.") and module is not None:
        for value in list(vars(module).values()):
            if isinstance(value, type) and value.__module__ == name:
                classes[value] = dict(vars(value))
environment = dict(os.environ)
tables = sys.modules["transformers.models.auto.modeling_auto"]
segmenters = dict(tables.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES)
"""
CHECK_STATE = """
assert dict(os.environ) == environment, os.environ.items() ^ environment.items()
for owner, before in classes.items():
    added = vars(owner).keys() - before.keys()
    assert added <= {"__slotnames__"}, (owner, added)  # Python's `copy` caches this one.
    assert all(vars(owner)[name] is value for name, value in before.items()), owner
"""
LOAD_EACH = """
from PIL import Image
import pytest

def load(auto_class, folder, **options):
    return auto_class.from_pretrained(folder, trust_remote_code=True, **options)

def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)

stored = torch.load("expected.pt")
for folder, expected in stored["classifiers"].items():
    inputs = load(hf.AutoImageProcessor, folder)(Image.open("photo.png"), return_tensors="pt")
    outputs = load(hf.AutoModelForImageClassification, folder)(**inputs, labels=torch.tensor([1]))
    assert_close([outputs.loss, outputs.logits], expected)
    best = hf.pipeline("image-classification", model=folder, trust_remote_code=True)("photo.png")[0]
    assert abs(best["score"] - expected[1].softmax(1).max()) < 1e-5
    assert load(hf.AutoModel, folder)(**inputs).pooler_output.ndim == 2
    assert load(hf.AutoModelForSemanticSegmentation, folder)(**inputs).logits.shape == (1, 3, 16, 16)
assert hf.pipeline("image-feature-extraction", model="locat", trust_remote_code=True)("photo.png")

for folder, expected in stored["segmenters"].items():
    model = load(hf.AutoModelForSemanticSegmentation, folder)
    loss = model(**inputs, labels=torch.ones(1, 9, 9, dtype=torch.long), loss_only=True).loss
    assert_close([loss, model(**inputs).logits], expected[:2])
    segments = hf.pipeline("image-segmentation", model=folder, trust_remote_code=True)("photo.png")
    assert [segment["label"] for segment in segments] == [f"LABEL_{index}" for index in expected[2].unique()]
    maps = load(hf.AutoImageProcessor, folder).post_process_semantic_segmentation(model(**inputs), [expected[2].shape])
    assert torch.equal(maps[0], expected[2])

processor = load(hf.AutoImageProcessor, "plain")
for name, expected in stored["images"].items():
    assert_close(processor([name, Image.open(name)], return_tensors="pt").pixel_values, expected)

for folder in ("plain", "sensor"):
    pixel_values = load(hf.AutoImageProcessor, folder)("grey16.png", return_tensors="pt").pixel_values
    assert_close(pixel_values, stored["deep"][folder])
torch.manual_seed(0)
mimetic = hf.AutoModel.from_config(load(hf.AutoConfig, "mimetic"), trust_remote_code=True)
assert_close(mimetic.state_dict(), stored["mimetic"])
changed = load(hf.AutoModelForImageClassification, "plain", use_gaussian_bias=True, image_size=24)
assert_close(changed(**inputs).logits, stored["changed"])
assert tables.MODEL_FOR_SEMANTIC_SEGMENTATION_MAPPING_NAMES == segmenters
"""
REFUSALS = """
import pytest, torch, transformers as hf

def load(auto_class, folder, **options):
    return auto_class.from_pretrained(folder, trust_remote_code=True, **options)

with pytest.raises(ValueError, match="lose some of this image's bits"):
    load(hf.AutoImageProcessor, "plain")("colour16.png")
with pytest.raises(ValueError, match="read_for_pipeline"):
    hf.pipeline("image-classification", model="sensor", trust_remote_code=True)("grey16.png")
for options in [{"pooling": "max"}, {"pooling": "distilled"}, {"readout_blocks": [9]}, {"gaussian_bias_blocks": [1]}]:
    with pytest.raises(Exception, match=f"`{next(iter(options))}"):
        load(hf.AutoModel, "plain", **options)
with pytest.raises(ValueError, match="takes no `attention_mask`"):
    load(hf.AutoModel, "plain")(torch.ones(1, 3, 16, 16), attention_mask=torch.ones(1, 17))
"""


@pytest.mark.parametrize(
    "auto_class",
    [hf.AutoModel, hf.AutoModelForImageClassification, hf.AutoModelForSemanticSegmentation, hf.AutoBackbone],
)
def test_a_saved_vit_carries_only_the_model(auto_class, tmp_path):
    files = list(save(build("jumbo", auto_class), tmp_path).glob("*.py"))
    code = "".join(path.read_text() for path in files)
    assert not re.search(
        r"class \w*Swin|TYPE_CHECKING|F401|os\.environ|^\s*(from|import) modeling_locality", code, re.M
    )
    allowed = {"PIL", "huggingface_hub", "numpy", "torch", "torchvision", "transformers", *sys.stdlib_module_names}
    for path in files:
        assert set(get_imports(path)) <= allowed
    for definition in ("class GaussianBias(", "def prr_pool(", "def make_registers("):
        assert code.count(definition) == 1


@pytest.mark.parametrize("path", sorted(ROOT.glob("modeling_locality/models/*.py")), ids=lambda path: path.stem)
def test_each_file_names_its_licence_and_describes_its_classes(path):
    assert "Apache License" in path.read_text().partition("\n")[0]
    classes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.ClassDef)]
    assert [node.name for node in classes if not ast.get_docstring(node)] == []


def write_images(folder):
    """Write ordinary images, and return their names. Also write two of 16 bits."""
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    noise().save(folder / "turned.jpg", exif=exif)
    transparent = noise()
    transparent.putalpha(noise(1).convert("L"))
    transparent.save(folder / "transparent.png")
    modes = {"photo.png": "RGB", "photo.tif": "RGB", "grey.tif": "L", "palette.gif": "P", "cmyk.jpg": "CMYK"}
    for name, mode in modes.items():
        noise().convert(mode).save(folder / name)
    Image.fromarray(np.full((4, 4), 900, np.uint16)).save(folder / "grey16.png")
    imagecodecs.imwrite(folder / "colour16.png", np.full((4, 4, 3), 900, np.uint16))
    return ["turned.jpg", "transparent.png", *modes]


@torch.no_grad()
def test_checkpoints_run_without_the_package_and_change_nothing_else(tmp_path, monkeypatch):
    processor = tiny_processor()
    stored = {"classifiers": {}, "segmenters": {}, "images": {}}
    for name in write_images(tmp_path):
        stored["images"][name] = processor(
            [tmp_path / name, Image.open(tmp_path / name)], return_tensors="pt"
        ).pixel_values
    inputs = processor(noise(), return_tensors="pt")

    classifiers = {variant: build(variant) for variant in VARIANTS}
    classifiers["mimetic"] = build("locat", mimetic_init=True)
    classifiers["siglip"] = tiny(use_cls_token=False, pooling="attention", interpolate_antialias=True, image_size=24)
    classifiers["dinov3"] = tiny(position_embedding_type="axial_rope", use_qk_norm=True)
    for name, model in classifiers.items():
        save(model, tmp_path / name)
        outputs = model(**inputs, labels=torch.tensor([1]))
        stored["classifiers"][name] = [outputs.loss, outputs.logits]
    for head in ("linear", "mlp", "multiscale", "guided"):
        model = SEGMENTER(build("locat", segmentation_head=head, readout_smoothing=0.5).config).eval()
        save(model, tmp_path / head)
        outputs = model(**inputs, labels=torch.ones(1, 9, 9, dtype=torch.long))
        [ids] = processor.post_process_semantic_segmentation(outputs, [noise().size[::-1]])
        stored["segmenters"][head] = [outputs.loss, outputs.logits, ids]
    save(tiny(), tmp_path / "sensor", LocalityImageProcessor(size=16, intensity={"window": [0, 1000], "bands": None}))
    monkeypatch.chdir(tmp_path)
    stored["deep"] = {
        folder: hf.AutoImageProcessor.from_pretrained(folder)("grey16.png", return_tensors="pt").pixel_values
        for folder in ("plain", "sensor")
    }
    torch.manual_seed(0)
    stored["mimetic"] = hf.AutoModel.from_config(classifiers["mimetic"].config).state_dict()
    changed = hf.AutoModelForImageClassification.from_pretrained("plain", use_gaussian_bias=True, image_size=24)
    stored["changed"] = changed(**inputs).logits
    torch.save(stored, tmp_path / "expected.pt")

    no_codecs = "sys.modules['tifffile'] = sys.modules['imagecodecs'] = None\n"
    exec(REFUSALS, {})
    run_without_package(no_codecs + RECORD_STATE + LOAD_EACH + REFUSALS + CHECK_STATE, cwd=tmp_path)


@pytest.mark.slow
def test_importing_the_package_changes_nothing_else(monkeypatch):
    for name in ("GOMP_SPINCOUNT", "KMP_BLOCKTIME"):
        monkeypatch.delenv(name, raising=False)
    use = """
import ctypes
ctypes.CDLL.mallopt = None  # Tuning the allocator would now fail.
from modeling_locality import *
LocalityImageProcessor(intensity={"window": [0, 1]})
"""
    run(sys.executable, "-c", RECORD_STATE + use + CHECK_STATE, cwd=ROOT)


@pytest.mark.slow
def test_the_library_imports_nothing_that_reads_data_sets():
    code = "import sys; from modeling_locality import CutMixCollator, SegmentationCollator, metric_path; "
    code += "print(sorted({'imagecodecs', 'datasets', 'modeling_locality.data'} & sys.modules.keys()))"
    assert run(sys.executable, "-c", code, cwd=ROOT).endswith("[]\n")
