"""The names of the files that we store."""

from pathlib import Path

# Any output folder
RECORD_FILE = ".locality-files.jsonl"
STAGING_FOLDER = ".saving"
LOCK_FILE = ".lock"

# A model
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")  # a large model is saved in shards
CODE_FILES = tuple(sorted(path.name for path in (Path(__file__).parents[1] / "models").glob("[!_]*.py")))
_SHARDS = ("model-*-of-*.safetensors", "model.safetensors.index.json")
MODEL_FILES = (CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_FILE, *_SHARDS, *CODE_FILES, "training_args.bin")
CARD_FILE = "README.md"
CARD_PLOT_FILE = "locality.png"

# A run
RECIPE_FILE = "recipe.yaml"
RUN_FILE = "run.json"
RUN_RESULTS_FILE = "all_results.json"
HISTORY_FILE = "locality_history.json"
TRAINER_STATE_FILE = "trainer_state.json"
REPORT_FOLDER = "report"

# A checkpoint
CHECKPOINT_PREFIX = "checkpoint-"
CHECKPOINT_MANIFEST_FILE = "checkpoint.json"
OPTIMIZER_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")
DINO_STATE_FILE = "dino_state.safetensors"
LORA_STATE_FILE = "lora_state.safetensors"
CHECKPOINT_FILES = (
    *MODEL_FILES,
    *OPTIMIZER_FILES,
    TRAINER_STATE_FILE,
    CHECKPOINT_MANIFEST_FILE,
    DINO_STATE_FILE,
    LORA_STATE_FILE,
)

# An analysis
REPORT_FILE = "report.html"
METRICS_FILE = "metrics.json"
HEADS_FILE = "heads.csv"
HEADS_PLOT_FILE = "mad_and_entropy.png"
_PLOTS = ("plane", "self_and_prefix", "outliers", "outlier_places", "gaussians", "history", "samples_[0-9]*")
ANALYSIS_FILES = (REPORT_FILE, METRICS_FILE, HEADS_FILE, HEADS_PLOT_FILE, *(f"{name}.png" for name in _PLOTS))

# Scores, predictions and checks
SCORES_FILE = "results.json"
CURVES_FILES = "curves_[0-9]*.png"
REVIEW_FILES = (REPORT_FILE, CURVES_FILES)
SECOND_REPORT_FILE = "scores.html"  # beside the report of an analysis or a study
LABELS_FILE = "predictions.csv"
LEGEND_FILE = "legend.csv"
MASKS_FOLDER = "masks"
OVERLAYS_FOLDER = "overlays"
SAMPLES_FILE = "samples.jpg"
CHECK_FILE = "check.json"

# Features
FEATURES_FOLDER = "features"
PCA_FOLDER = "pca"

# An export
ONNX_FILE = "model.onnx"
ONNX_WEIGHTS_FILE = "model.onnx.data"  # only beside a model of over 2 GB
EXPORT_FILE = "export.json"

# A study
SUMMARY_CSV_FILE = "summary.csv"
SUMMARY_MARKDOWN_FILE = "summary.md"
EFFECTS_FILE = "effects.csv"
STUDY_FILES = (
    SUMMARY_CSV_FILE,
    SUMMARY_MARKDOWN_FILE,
    EFFECTS_FILE,
    REPORT_FILE,
    "planes.png",
    "score.png",
    "min_mad.png",
)
