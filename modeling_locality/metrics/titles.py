"""What the scores are called where people read them."""

SCORE_TITLES = {
    "accuracy": "Top-1 accuracy",
    "mean_iou": "Mean IoU",
    "pixel_accuracy": "Pixel accuracy",
    "knn_accuracy": "k-NN accuracy",
    "corloc": "CorLoc",
}
LOCALITY_TITLES = {"min_mad": "Lowest MAD", "max_outlier_fraction": "Share of outlier patches"}
LOWEST_HEAD_TITLES = ("min_mad", "on itself", "on prefix", "min_raw_mad", "on itself", "on prefix")


def titles_of(*scores: str) -> dict[str, str]:
    return {score: SCORE_TITLES[score] for score in scores}
