"""The names of the files that we store."""

from pathlib import Path

# Any output folder
RECORD_FILE = ".locality-files.jsonl"  # lists the files that we wrote in the folder
STAGING_FOLDER = ".saving"
LOCK_FILE = ".lock"

# A model
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")  # a large model is saved in shards
CODE_FILES = tuple(path.name for path in Path(__file__).parents[1].glob("models/[!_]*.py"))
_SHARDS = ("model-*-of-*.safetensors", "model.safetensors.index.json")
MODEL_FILES = (CONFIG_FILE, PROCESSOR_FILE, WEIGHTS_FILE, *_SHARDS, *CODE_FILES, "training_args.bin")
CARD_FILE = "README.md"
CARD_PLOT_FILE = "locality.png"

# A run
RECIPE_FILE = "recipe.yaml"
RUN_FILE = "run.json"
SEEN_PHOTOS_FILE = "seen_photos.json"
EXPORT_PHOTOS_FILE = "export_photos.json"  # an export's copy of it, named apart since a folder may hold both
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
_STATE_FILES = (TRAINER_STATE_FILE, DINO_STATE_FILE, LORA_STATE_FILE)
CHECKPOINT_FILES = (*MODEL_FILES, *OPTIMIZER_FILES, *_STATE_FILES, CHECKPOINT_MANIFEST_FILE)

# An analysis
REPORT_FILE = "report.html"
METRICS_FILE = "metrics.json"
HEADS_FILE = "heads.csv"
HEADS_PLOT_FILE = "mad_and_entropy.png"
_LOCALITY_PLOTS = ("mad_by_block", "plane", "self_and_prefix", "gaussians", "history")
_PLOTS = (*_LOCALITY_PLOTS, "outliers", "outlier_places", "samples_[0-9]*")
ANALYSIS_FILES = (REPORT_FILE, METRICS_FILE, HEADS_FILE, HEADS_PLOT_FILE, *(f"{name}.png" for name in _PLOTS))

# Scores, predictions and checks
SCORES_FILE = "results.json"
CURVES_FILES = "curves_[0-9]*.png"
REVIEW_FILES = (REPORT_FILE, CURVES_FILES)
SECOND_REPORT_FILE = "scores.html"  # used where an analysis or a study already has a report.html
LABELS_FILE = "predictions.csv"
LEGEND_FILE = "legend.csv"
MASKS_FOLDER = "masks"
OVERLAYS_FOLDER = "overlays"
HEATMAPS_FOLDER = "heatmaps"
CONFIDENCE_FOLDER = "confidence"
LABELME_FOLDER = "labelme"
COCO_FOLDER = "coco"
COCO_FILE = "annotations.json"
REGIONS_FILE = "regions.csv"
PREDICTED_PHOTOS_FILE = ".locality-predictions.json"  # which model made a folder's predictions, and of which photos
_PHOTO_FOLDERS = (MASKS_FOLDER, OVERLAYS_FOLDER, CONFIDENCE_FOLDER, HEATMAPS_FOLDER, LABELME_FOLDER, COCO_FOLDER)
PREDICTION_FILES = (LABELS_FILE, LEGEND_FILE, REGIONS_FILE, COCO_FILE, *(f"{name}/**/*" for name in _PHOTO_FOLDERS))
SAMPLES_FILE = "samples.jpg"
CHECK_FILE = "check.json"
SUGGESTED_FILE = "suggested.csv"
SUGGESTED_SHEET_FILE = "suggested.jpg"

# Features
FEATURES_FOLDER = "features"
PCA_FOLDER = "pca"

# An export
ONNX_FILE = "model.onnx"
ONNX_WEIGHTS_FILE = "model.onnx.data"  # torch stores the weights of a model over 1,536 MB separately
EXPORT_FILE = "export.json"

# A study
SUMMARY_CSV_FILE = "summary.csv"
SUMMARY_MARKDOWN_FILE = "summary.md"
EFFECTS_FILE = "effects.csv"
_STUDY_PLOTS = ("planes.png", "score.png", "min_mad.png")
STUDY_FILES = (SUMMARY_CSV_FILE, SUMMARY_MARKDOWN_FILE, EFFECTS_FILE, REPORT_FILE, *_STUDY_PLOTS)
