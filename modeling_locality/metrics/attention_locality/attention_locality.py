"""The entry point that `evaluate.load` copies into its cache."""

from modeling_locality.metrics.locality_module import AttentionLocality  # noqa: F401
