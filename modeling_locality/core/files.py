"""The names of the files that we store."""

# A model
CONFIG_FILE = "config.json"
PROCESSOR_FILE = "preprocessor_config.json"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_PATTERNS = ("model*.safetensors", "model.safetensors.index.json")  # a large model is saved in shards
CARD_FILE = "README.md"
CARD_PLOT_FILE = "locality.png"

# A run
RECIPE_FILE = "recipe.yaml"
RUN_FILE = "run.json"
RUN_RESULTS_FILE = "all_results.json"
HISTORY_FILE = "locality_history.json"
TRAINER_STATE_FILE = "trainer_state.json"
REPORT_FOLDER = "report"
LOCK_FILE = ".lock"

# A checkpoint
CHECKPOINT_PREFIX = "checkpoint-"
CHECKPOINT_MANIFEST_FILE = "checkpoint.json"
STAGING_FOLDER = ".saving"
OPTIMIZER_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")
DINO_STATE_FILE = "dino_state.safetensors"

# An analysis
REPORT_FILE = "report.html"
METRICS_FILE = "metrics.json"
HEADS_FILE = "heads.csv"
HEADS_PLOT_FILE = "mad_and_entropy.png"

# Scores, predictions and checks
SCORES_FILE = "results.json"
LABELS_FILE = "predictions.csv"
LEGEND_FILE = "legend.csv"
MASKS_FOLDER = "masks"
OVERLAYS_FOLDER = "overlays"
SAMPLES_FILE = "samples.jpg"
CHECK_FILE = "check.json"

# A study
SUMMARY_CSV_FILE = "summary.csv"
SUMMARY_MARKDOWN_FILE = "summary.md"
EFFECTS_FILE = "effects.csv"
