"""Metrics as the two papers report them, in percent and years."""

DEPTH_PAPER = "The Deeper, the Better"

#: mA, Acc, Prec, Rec and F1, by shipped model name and threshold rule. Tables I and III.
ATTRIBUTE_SCORES = {
    ("peta-resnet18", "f1"): (74.09, 67.45, 75.40, 81.01, 78.10),
    ("peta-resnet34", "f1"): (75.75, 69.40, 77.03, 82.24, 79.55),
    ("peta-resnet50", "f1"): (84.68, 78.89, 86.38, 86.41, 86.39),
    ("celeba-resnet18", "fpr@10"): (85.75, 63.47, 86.43, 70.32, 77.55),
    ("celeba-resnet34", "fpr@10"): (86.55, 65.18, 86.55, 72.34, 78.81),
    ("celeba-resnet34", "fpr@8"): (85.72, 66.67, 82.25, 77.79, 79.96),
    ("celeba-resnet34", "f1"): (83.16, 65.20, 77.80, 80.19, 78.98),
}

#: mA and F1 of ResNet34 on PETA in the depth paper's Table IV, which differs from its Table I.
TABLE_IV_RESNET34 = (84.54, 81.65)

#: Gender accuracy and age MAE by metres, on the distance paper's FVG and MMV data. Section 5.3.
DISTANCE_SCORES = {4: (95.0, 1.1), 10: (85.0, 1.5)}
#: The p-values of the distance paper's paired tests of 4 m against 10 m.
P_VALUES = {"Gender": 0.18, "MAE": 0.27}

#: The result that the papers report for each ablation variant, relative to their own baseline.
CLAIMS = {
    "Inception v3": "mA +0.2, F1 -0.3",
    "DenseNet121": "mA -1.4, F1 -2.3",
    "Dense head": "mA -0.2, F1 -0.7",
    "Sample weights, FPR@20": "higher mA, more false positives",
    "No sample weights, F1 calibration": "best",
    "No sample weights, no calibration": "worst",
    "Stretch and crop": "mA -0.1, F1 -4.9, but with ResNet34 against ResNet50",
    "No augmentation": "mA -0.5, F1 -0.7",
    "With rotation": "mA -1.5, F1 -1.4",
    "Reversed": "less stable, overfits",
    "MobileNetV2": "gender -3.8, MAE +0.7",
    "EfficientNet-B0": "gender -2.9, MAE +0.3",
    "ResNet50": "similar accuracy, higher loss",
}
