"""The entry point that `evaluate.load` copies into its cache."""

from modeling_locality.metrics.evaluate_modules.iou_module import SegmentationIoU  # noqa: F401
