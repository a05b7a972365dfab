"""Glossary for the evidence text. Each text lists the definitions of the terms that it uses."""

import re

from softbio.reporting.evidence import papers

#: Maps each term to a regular expression that detects it, and to its definition.
_TERMS = {
    "The depth paper": (
        "[Dd]epth paper",
        f"“{papers.DEPTH_PAPER}”, by Bekele and Lawson (2019), on clothes and face attributes",
    ),
    "The distance paper": (
        "[Dd]istance paper",
        "Das and colleagues (2025), on the age and gender of far faces",
    ),
    "Unseen people": ("[Uu]nseen", "people who are in no training picture, as in your own photos"),
    "Threshold": ("[Tt]hreshold", "the probability from which the answer is yes"),
    "Threshold rules": (
        "`f1|F1 calibration",
        "f1 sets each threshold where precision equals recall, and f1-capped at most at 50%",
    ),
    "Near chance": ("[Nn]ear chance", "under 60% balanced accuracy"),
    "Balanced accuracy": (
        "[Bb]alanced accuracy|[Nn]ear chance",
        "accuracy, where cases with and without an attribute count alike; guessing scores 50",
    ),
    "mA": (
        r"\bmA\b",
        "mean accuracy, where cases with and without an attribute count alike; guessing scores 50",
    ),
    "Precision": (r"[Pp]recision|\bPrec\b", "the share of yes answers that are right"),
    "Recall": (r"[Rr]ecall|\bRec\b", "the share of true cases that are found"),
    "False-positive rate": (
        "[Ff]alse-positive rate|(?i:fpr@)",
        "the share of those without an attribute who get a yes; FPR@10 sets it to 10%",
    ),
    "F1": (r"\bF1\b", "one score for how many attributes are found, and how many of them rightly"),
    "Acc": (r"\bAcc\b", "a picture's right findings, over its true and found attributes together"),
    "Plain acc": ("Plain acc", "the share of all yes and no answers that are right"),
    "AUC": (
        "AUC",
        "how often a picture with an attribute scores above one without; guessing scores 50",
    ),
    "ECE": ("ECE", "how many points a stated probability is from the share that turns out true"),
    "Calibration": ("[Cc]alibrat", "adjusting probabilities or thresholds on labelled pictures"),
    "MAE": ("MAE", "how many years an age is off, on average"),
    "Age interval": (
        "[Ii]nterval holds|age interval|Coverage",
        "a range that is meant to hold the true age of 90% of faces, its coverage",
    ),
    "Simulated distance": (
        "[Ss]imulated",
        "a sharp picture, shrunk and blurred as a 1080p camera with a 90 degree view would see it",
    ),
    "Undegraded": ("Undegraded", "a face as it is, at no simulated distance"),
    "ResNet": (r"ResNet\d", "an image network; its number counts its layers"),
    "Plain networks": (
        r"[Pp]lain (?!acc)",
        "trained for the benchmark's score, with nothing that steers their heatmaps",
    ),
    "Splicing": (
        "[Ss]plic",
        "training on people joined from parts, so that a hat can be told only from the head",
    ),
    "Seed luck": ("[Ss]eed", "how much a figure moves when a network is merely trained again"),
    "Context": ("[Cc]ontext", "the rest of the picture, such as a suit as a hint of its shoes"),
    "Grad-CAM": ("Grad-CAM", "the heatmap on this page: the regions that raised a score"),
    "Zone": (r"\b[Zz]one", "the band of a picture where an attribute belongs: the top, for a hat"),
    "Peak": (r"\b[Pp]eak", "a heatmap's hottest pixel"),
    "Blob": ("[Bb]lob", "a map that always marks the middle of the picture"),
    "Correlation": ("[Cc]orrelation", "how alike two maps are, from 0 for not at all to 1"),
    "Epoch": ("[Ee]poch", "one pass of training over the pictures"),
    "Folds": (r"\b[Ff]olds?\b", "equal parts of the data, each tested on by a network of its own"),
    "p": (r"\bp is\b", "how often luck alone would give so large a change"),
    "Sample weights": ("[Ss]ample weights", "a rare attribute's cases count for more in training"),
    "Dense head": ("Dense head", "one more layer between the pooled features and the answers"),
    "Inception v3, DenseNet121": ("Inception", "other image networks"),
    "EfficientNet, MobileNet": ("EfficientNet", "light image networks; B3 is larger than B0"),
    "Augmentation": ("[Aa]ugmentation", "training on flipped, shifted and recoloured copies"),
    "Progressive": (
        "[Pp]rogressive",
        "training from near faces to far ones; reversed and mixed are other orders",
    ),
    "Fusion": ("[Ff]usion", "reading a middle layer's features beside the last one's"),
    "Equalisation": ("[Ee]qualisation", "evening out a face's contrast first"),
    "WebP copy": ("WebP", "the data set's pictures, compressed once more"),
    "PETA": ("PETA", "a benchmark of pedestrians, cut from surveillance footage"),
    "CCP": ("CCP", "a data set of street fashion photos, with each garment outlined"),
    "VOC": ("VOC", "a data set of holiday snaps"),
    "CelebA": ("CelebA", "a benchmark of celebrities' faces"),
    "FairFace": ("FairFace", "a data set of faces in everyday photos, of all ages and groups"),
    "LFW": ("LFW", "a data set of faces in news photos"),
    "UTKFace": ("UTKFace", "a data set of faces of all ages"),
}


def find_terms(text: str) -> dict[str, str]:
    """Return the definition of each glossary term that occurs in ``text``.

    >>> list(find_terms("MAE on LFW"))
    ['MAE', 'LFW']
    """
    return {
        term: definition
        for term, (pattern, definition) in _TERMS.items()
        if re.search(pattern, text)
    }
