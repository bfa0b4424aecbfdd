"""What the scores are called where people read them."""

SCORE_TITLES = {
    "accuracy": "Top-1 accuracy",
    "mean_iou": "Mean IoU",
    "pixel_accuracy": "Pixel accuracy",
    "knn_accuracy": "k-NN accuracy",
}
LOCALITY_TITLES = {"min_mad": "Lowest MAD", "max_outlier_fraction": "Share of outlier patches"}


def titles_of(*scores: str) -> dict[str, str]:
    return {score: SCORE_TITLES[score] for score in scores}
