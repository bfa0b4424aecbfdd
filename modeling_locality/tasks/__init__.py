"""All that differs between classification, segmentation and DINO. `task.py` is the interface."""
