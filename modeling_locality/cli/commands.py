"""The commands. Each is the file of that name."""

COMMANDS = {
    "train": "Train a classifier, a segmenter or a DINO backbone from a recipe.",
    "analyze": "Report where vision transformers look, and their outlier tokens.",
    "features": "Write each photo's patch features, and their PCA pictures.",
    "convert": "Import a checkpoint, and add the Gaussian bias, PRR or registers.",
    "evaluate": "Score a model, or its frozen features.",
    "predict": "Write labels or masks for photos.",
    "export": "Write a model as ONNX, for any batch and image size.",
    "check": "Say what a data set holds, and what would go wrong.",
    "study": "Run conditions and seeds, and tabulate them.",
    "push": "Upload a finished run with its card.",
}
