from ..models.image_processing_locality import resized_argmax  # noqa: F401
