from ..models.image_files import MAX_PIXELS, MAX_VALUES, orientation, read_pixels, turn  # noqa: F401
