"""The workflows: recipes, one public function for each command, and the command line over them."""

# The fields of `DataOptions` that a job has no use for. Both its function and its command refuse them.
NOT_FOR_ANALYSING = ("run_length_order", "train_split", "max_train_samples", "holdout_fraction", "class_names")
NOT_FOR_CHECKING = ("check_data", "max_train_samples", "max_eval_samples")
NOT_FOR_PREDICTING = (
    "run_length_order",
    "data",
    "train_split",
    "holdout_fraction",
    "label_column",
    "class_names",
    "max_train_samples",
)
NOT_FOR_SUGGESTING = ("data", "train_split", "holdout_fraction", "class_names", "max_train_samples")
