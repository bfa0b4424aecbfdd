from collections.abc import Sequence

from ..data.options import DataOptions
from ..jobs.options import NOT_FOR_PREDICTING
from ..jobs.predict import predict
from ..tasks.task import PredictionOptions
from .flags import Parser, flags_for


def run(arguments: Sequence[str]) -> None:
    parser = Parser("predict")
    parser.add_argument("model", help="A classifier or a segmenter: a Hub id or a folder.")
    parser.add_argument("images", nargs="+", help="Photos, folders, zips or Hub ids.")
    parser.flag("output_dir", str, "Where the predictions go.", required=True)
    parser.flags_of(PredictionOptions)
    parser.flags_of(DataOptions, omit=NOT_FOR_PREDICTING)
    parsed = parser.parse(arguments)

    predictions = predict(parsed.model, parsed.images, **flags_for(parsed, PredictionOptions, DataOptions))
    print(f"Predictions: {predictions.save(parsed.output_dir)}")
