"""The About tab: intended use, limits, privacy and data terms."""

import gradio as gr

from softbio.ui.retention import RETENTION_SECONDS

_RETENTION_MINUTES = RETENTION_SECONDS // 60
_TEXT = f"""
## What it is for

Research, teaching and audits of attribute recognition. A shallow and a deep ResNet, trained the
same way, look at the same person. Their Grad-CAM maps show which regions raised each score,
and their occlusion maps which regions each one needs.
**Distance** shows what networks still make of a body or a face as it moves away, **Video** pools
the answers over a clip, **Audit** finds a network's mistakes on your own labels, and **Evidence**
puts both papers' claims to the test.

softbio describes and explains. It does not identify or match people, and it does not infer race or
ethnicity. Do not use it to watch people or to decide anything about them.

## Limits

- Gender and age are what the data sets' annotators **perceived**. They are not facts about anyone.
- Probabilities are calibrated on surveillance crops, fashion photos and portraits, or on faces from
  the web and the news. On other photos, they can be too confident.
- A *yes* is a probability above the attribute's threshold, which for a rare attribute can be well
  under 50%. Close to the threshold, the page says *unsure*.
- Distances are simulated. The age interval holds for 90% of faces, not of every group.
- In a clip, people are followed by position alone, so two who meet can swap tracks.
- An attribute marked *near chance* did little better than guessing on unseen people. One
  marked *untested* has too few labels from people to be scored.
- A heatmap is the network's own, and is never moved to where it should be. Heat on a suit for
  *leather shoes* means that the network guessed the shoes from the suit.

## Your pictures

They go only to the machine that serves this page. It deletes uploads and results after about
{_RETENTION_MINUTES} minutes and when it stops, and shows them to no other visitor. Downloads carry
no metadata, and the app has no analytics.

## Data and terms

The people networks learned from PETA (Deng, Luo, Loy and Tang, 2014), CCP (Yang, Luo and Lin,
2014), VOC 2007 (Everingham and colleagues) and eleven more data sets, which their model cards
credit. Where those have no label, the pictures were model-labelled with SigLIP 2. The PETA networks
learned from PETA alone. The face and age networks learned from CelebA (Liu, Luo, Wang and Tang,
2015), UTKFace (Zhang, Song and Qi, 2017), FairFace (Karkkainen and Joo, 2021) and LFW (Huang and
colleagues, 2007), and the segmenter from CelebA and Penn-Fudan (Wang, Shi, Song and Shen, 2007).
These weights are for
**non-commercial research only**. The code is under the MIT licence.

The methods follow [The Deeper, the Better](https://arxiv.org/abs/1901.03756) (Bekele and Lawson,
2019) and [Transfer Learning-Based Distance-Adaptive Global Soft Biometrics Prediction in
Surveillance](https://doi.org/10.3390/electronics14183719) (Das and colleagues, 2025). The examples
come from OpenCV's sample video and NASA.
"""


def build_tab() -> None:
    gr.Markdown(_TEXT, elem_id="about")
