import re
import sys

import pytest

from modeling_locality.commands.cli import main
from modeling_locality.commands.cli.commands import COMMANDS
from modeling_locality.commands.recipes.keys import recipe_keys
from tests.support.files import class_folders, mask_folders, write_images
from tests.support.processes import run


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: locality {command}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "first"),
    [("convert", ["use_gaussian_bias", "pooling", "num_register_tokens"]), ("train", ["data", "model", "output_dir"])],
)
def test_help_lists_the_main_flags_before_those_that_read_data(command, first, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = re.findall(r"^  --(\w+)", capsys.readouterr().out, re.MULTILINE)
    assert flags[:3] == first
    assert flags.index("data_config") >= 12
    assert set(flags if command == "train" else first) <= recipe_keys("segmentation").keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["analyse"], "Did you mean 'analyze'"),
        (["train"], "recipe"),
        (["train", "quickstrat"], "Did you mean 'quickstart'"),
        (["train", "segmentation/probe"], "--data"),
        (["train", "segmentation/finetune", "--data", "x"], "--model"),
        (["analyze", "x", "--max_imags", "3"], "Did you mean 'max_images'"),
        (["analyze", "x", "--batch-size", "many"], "whole number"),
        (["evaluate", "x", "--data", "y", "--protocol", "z"], "must be one of"),
        (["convert", "x", "--output_dir", "y", "--test_time_registers"], "--data"),
        (["push", "./no/such/folder", "user/name"], "no finished model"),
    ],
)
def test_mistakes_exit_with_status_2(cli, arguments, message):
    assert message in cli(*arguments, status=2)


def test_check_describes_masks(cli, tmp_path):
    printed = cli(
        "check", mask_folders(tmp_path / "data"), "--class_names", "[bold]a", "b", "c", "--output_dir", tmp_path
    )
    assert "Mask values: 0, 1, 2, 255" in printed
    assert "[bold]a" in printed
    assert "22x18 (2)" in printed
    assert "No problems" in printed
    assert (tmp_path / "samples.jpg").exists()


def test_check_gives_every_problem_its_fix(cli, tmp_path):
    data = write_images(mask_folders(tmp_path / "data"), "images/train/lonely.jpg")
    command = ("check", data, "--class_names", "a,b", "--output_dir", tmp_path)
    printed = cli(*command, status=2)
    assert all(
        text in printed for text in ("lonely.jpg has no mask", "--skip_bad_files", "holds 2", "--ignore_index 2")
    )
    cli(*command, "--skip_bad_files", "--ignore_index", 2)


def test_check_describes_class_folders(cli, tmp_path):
    printed = cli("check", class_folders(tmp_path / "data"), "--output_dir", tmp_path)
    assert printed.count("33.33%") == 3
    assert "scored on: test" in printed


def test_importing_the_package_and_the_command_line_stays_light():
    heavy = "{'datasets', 'evaluate', 'timm', 'matplotlib'}"
    assert (
        run(
            sys.executable,
            "-c",
            f"import sys, modeling_locality.commands.cli; print(sorted({heavy} & set(sys.modules)))",
        )
        == "[]\n"
    )
