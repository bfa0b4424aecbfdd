"""The entry point that `evaluate.load` copies into its cache."""

from modeling_locality.metrics.evaluate_modules.locality_module import AttentionLocality  # noqa: F401
