from collections.abc import Sequence
from pathlib import Path

from ..core.files import FEATURES_FOLDER, PCA_FOLDER
from ..data.options import DataOptions
from ..features.frames import FeatureOptions
from ..jobs.features import features_to_folder
from ..jobs.options import NOT_FOR_PREDICTING
from .flags import Parser, flags_for


def run(arguments: Sequence[str]) -> None:
    parser = Parser("features")
    parser.add_argument("model", help="A Hub id or a folder.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.flag("output_dir", str, "Where the features and the pictures go.", required=True)
    parser.flag("mask_background", bool, "Black out the background in the PCA pictures.", False)
    parser.flags_of(FeatureOptions)
    parser.flags_of(DataOptions, omit=NOT_FOR_PREDICTING)
    parsed = parser.parse(arguments)
    options = flags_for(parsed, FeatureOptions, DataOptions)
    folder = features_to_folder(parsed.model, parsed.images, Path(parsed.output_dir), parsed.mask_background, **options)
    print(f"Features: {folder / FEATURES_FOLDER}\nPictures: {folder / PCA_FOLDER}")
