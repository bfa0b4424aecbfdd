from ..models.image_modes import (  # noqa: F401
    Pixels,
    colour_bands,
    guess_window,
    is_deep,
    looks_like_alpha,
    rgb_tensor,
    without_no_data,
)
