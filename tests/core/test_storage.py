import errno
import os
from pathlib import Path

import pytest

from modeling_locality.core.errors import UserError
from modeling_locality.core.output_folder import OutputFolder
from modeling_locality.core.storage import read_json, read_record


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[" * 100_000 + "]" * 100_000, "nested too deeply"),
        ('{"width": ' + "9" * 5000 + "}", "a number of 5000 digits"),
        ('{"width": ' + "9" * 400 + "}", "a number of 400 digits"),
        ('{"width": ', "not valid JSON"),
    ],
    ids=["deep", "too long for int", "too large for float", "cut short"],
)
def test_unreadable_json_is_refused_by_name(tmp_path, text, message):
    (tmp_path / "results.json").write_text(text)
    with pytest.raises(UserError, match=rf"results\.json .*{message}"):
        read_json(tmp_path / "results.json")
    with pytest.raises(UserError, match="did not write"):
        OutputFolder(tmp_path).require_free("results.json")


def test_long_ids_are_read_exactly(tmp_path):
    (tmp_path / "a.json").write_text(f"[{2**128}, -3]")
    assert read_json(tmp_path / "a.json") == [2**128, -3]


@pytest.mark.parametrize("text", ["[]", '{"format_version": "one"}'])
def test_other_json_is_not_taken_for_a_record(tmp_path, text):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(UserError, match="is not a record"):
        read_record(tmp_path / "run.json")


def rename_as_on_windows(source, target):
    if Path(target).exists():
        raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists")
    os.link(source, target)
    Path(source).unlink()


@pytest.mark.parametrize("is_on_another_disk", [False, True])
def test_a_file_is_replaced_in_one_step_and_never_written_over(tmp_path, monkeypatch, is_on_another_disk):
    output = OutputFolder(tmp_path / "out")
    output.write_record("a.json", {"value": "old"})
    os.link(output.path / "a.json", tmp_path / "old.json")  # it changes only if the old file is written over
    real_replace = os.replace

    def replace(source, target):
        if is_on_another_disk and ".saving" in Path(source).parts and ".saving" not in Path(target).parts:
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        real_replace(source, target)

    monkeypatch.setattr(os, "rename", rename_as_on_windows)
    monkeypatch.setattr(os, "replace", replace)
    output.write_record("a.json", {"value": "new"})
    assert read_json(output.path / "a.json")["value"] == "new"
    assert read_json(tmp_path / "old.json")["value"] == "old"
    assert sorted(path.name for path in output.path.iterdir()) == [".locality-files.jsonl", "a.json"]
