"""No command changes a file that is not ours."""

import errno
import os
import resource
import shutil

import pytest

import modeling_locality as ml
from modeling_locality.commands.cli.commands import COMMANDS
from modeling_locality.core.files import RECORD_FILE
from modeling_locality.core.output_folder import OutputFolder
from tests.support.files import class_folders, mask_folders, write_recipe
from tests.support.models import SEGMENTER, save, tiny
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("blank_plots")

# Each command's uses, without `--output_dir`. A new command must be added here.
USES = {
    "train": ["tiny.yaml --data photos --max_steps 1 --locality_images 2 --overwrite"],
    "analyze": ["classifier --data photos --max_images 2"],
    "convert": ["classifier --use_gaussian_bias"],
    "evaluate": ["classifier --data photos", "segmenter --data masks"],
    "predict": ["classifier photos/test --overwrite", "segmenter masks/images/val --overwrite"],
    "suggest": ["classifier photos/test --count 2 --input_size 16"],
    "export": ["classifier"],
    "features": ["classifier photos/test"],
    "check": ["masks"],
    "study": ["study.yaml"],
    "push": [],  # it writes nothing here
}
STUDY = "recipe: tiny.yaml\nset: {data: photos, max_steps: 1}\nconditions: {only: {}}"


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "modeling_locality.commands.export.write_onnx", lambda model, path, **_: path.write_text("slow")
    )
    write_recipe(tmp_path)
    (tmp_path / "study.yaml").write_text(STUDY)
    class_folders(tmp_path / "photos", train=6, test=3)
    mask_folders(tmp_path / "masks", train=2, val=2)
    save(tiny(id2label=dict(enumerate(["blue", "green", "red"]))), tmp_path / "classifier")
    save(tiny(SEGMENTER, num_labels=3), tmp_path / "segmenter")


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def fill(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"mine": true}')
    return contents(folder)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_users_files_under_our_names_are_untouched(cli, tmp_path, command):
    for index, use in enumerate(USES[command]):
        arguments = (command, *use.split(), "--output_dir")
        cli(*arguments, tmp_path / f"ours-{index}")
        names = [name for name in contents(tmp_path / f"ours-{index}") if not name.endswith(RECORD_FILE)]
        # A README is left alone without a refusal. One file of code, or of a checkpoint, stands for all.
        alone = [
            name
            for name in names
            if not name.endswith(("README.md", ".lock"))
            and (not name.endswith(".py") or name == "modeling_locality_vit.py")
            and ("checkpoint-" not in name or name.endswith(".safetensors"))
        ]
        assert alone
        for number, chosen in enumerate([names, *([name] for name in alone)]):
            folder = tmp_path / f"theirs-{index}-{number}"
            before = fill(folder, chosen)
            printed = cli(*arguments, folder, status=2)
            assert contents(folder) == before and "Training " not in printed, chosen


@pytest.mark.parametrize(
    ("command", "has_record"),
    [(name, True) for name in COMMANDS if name not in ("convert", "features", "suggest")]
    + [("train", False), ("study", False)],
)
def test_a_command_replaces_its_own_files_and_no_others(cli, tmp_path, command, has_record):
    for index, use in enumerate(USES[command]):
        folder = tmp_path / f"out-{index}"
        cli(command, *use.split(), "--output_dir", folder)
        for record in () if has_record else list(folder.rglob(RECORD_FILE)):
            record.unlink()
        mine = ["notes.txt", "model-old.safetensors", "report/notes.txt", "checkpoint-1/notes.txt", ".saving/notes.txt"]
        before = fill(folder, mine)
        cli(command, *use.split(), "--output_dir", folder)
        after = contents(folder)
        assert after.keys() >= before.keys()
        assert all(after[name] == before[name] for name in mine)


@pytest.mark.parametrize("command", ["train", "convert"])
def test_a_users_readme_stays(cli, tmp_path, command):
    before = fill(tmp_path / "out", ["README.md"])
    assert "is left as it is" in cli(command, *USES[command][0].split(), "--output_dir", "out")
    assert contents(tmp_path / "out")["README.md"] == before["README.md"]


def test_a_corrected_mask_becomes_the_users(cli, tmp_path):
    cli("predict", "segmenter", "masks/images/val", "--output_dir", "out")
    shutil.copy("masks/masks/val/0.png", "out/masks/0.png")
    assert "0.png" in cli("predict", "segmenter", "masks/images/val", "--output_dir", "out", status=2)


def test_a_legend_of_ours_does_not_make_true_masks_ours(cli, tmp_path):
    cli("predict", "segmenter", "masks/images", "--output_dir", "out")
    shutil.copy("out/legend.csv", "masks")
    shutil.copytree("out/overlays", "masks/overlays")
    before = contents(tmp_path / "masks")
    cli("predict", "segmenter", "masks/images", "--output_dir", "masks", status=2)
    assert contents(tmp_path / "masks") == before


def test_a_released_run_can_be_overwritten_around_the_users_files(cli, tmp_path):
    shutil.unpack_archive(ROOT / "tests/released/format-1.zip", tmp_path)
    fill(tmp_path / "interrupted", ["checkpoint-3/notes.txt"])
    for run in ("finished", "interrupted"):
        cli("train", *USES["train"][0].split(), "--output_dir", run)
    assert list(contents(tmp_path / "interrupted/checkpoint-3")) == ["notes.txt"]


@pytest.mark.parametrize("name", ["out", "out/masks", "out/.saving"])
def test_a_file_in_place_of_a_folder_is_refused(cli, tmp_path, name):
    fill(tmp_path, [name])
    assert name in cli("predict", "segmenter", "masks/images/val", "--output_dir", "out", status=2)


def test_the_functions_refuse_too(tmp_path):
    before = fill(tmp_path / "out", ["model.safetensors", "metrics.json"])
    with pytest.raises(ml.UserError, match=r"model\.safetensors"):
        ml.convert("classifier", output_dir="out")
    with pytest.raises(ml.UserError, match=r"metrics\.json"):
        ml.analyze("classifier").save("out")
    assert contents(tmp_path / "out") == before


def test_a_conversion_that_cannot_be_written_leaves_nothing(cli, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (12_000, limits[1]))  # the kernel then refuses, as on a full disk
    try:
        assert "Could not write the model" in cli("convert", "classifier", "--output_dir", "out", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not contents(tmp_path / "out")
    cli("convert", "classifier", "--output_dir", "out")


def test_a_record_cut_short_keeps_the_earlier_files_ours(tmp_path):
    OutputFolder("out").write_record("a.json", {"a": 1})
    with (tmp_path / "out" / RECORD_FILE).open("a") as record:
        record.write('\n["b.js')
    OutputFolder("out").write_record("b.json", {"b": 1})
    assert OutputFolder("out").owns("a.json")
    assert OutputFolder("out").owns("b.json")
    with pytest.raises(RuntimeError, match="the disk is full"), OutputFolder("out").writing("more"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_evaluating_into_an_analysis_keeps_its_report(cli, tmp_path):
    cli("analyze", "classifier", "--output_dir", "out")
    before = contents(tmp_path / "out")["report.html"]
    assert "scores.html" in cli("evaluate", "classifier", "--data", "photos", "--output_dir", "out")
    assert contents(tmp_path / "out")["report.html"] == before
    assert (tmp_path / "out/scores.html").exists()


def test_a_config_edited_in_a_checkpoint_outlives_it(cli, tmp_path):
    arguments = ("train", *USES["train"][0].split(), "--output_dir", "out")
    cli(*arguments)
    (tmp_path / "out/checkpoint-1/config.json").write_text('{"mine": true}')
    cli(*arguments, "--max_steps", 2)
    assert contents(tmp_path / "out/checkpoint-1") == {"config.json": b'{"mine": true}'}
