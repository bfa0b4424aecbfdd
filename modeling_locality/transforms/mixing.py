from .cutmix import cutmix, cutmix_box, erase, mixup  # noqa: F401  # MOVED
