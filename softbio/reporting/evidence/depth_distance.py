"""Evidence on whether a deeper body model keeps more accuracy at simulated distances."""

from softbio.evaluation.uncertainty import Estimate
from softbio.reporting.evidence.rendering import render_conclusion, render_section
from softbio.reporting.evidence.section import Conclusion
from softbio.settings import Settings


class PairedScores(Settings):
    shallow: Estimate
    deep: Estimate
    #: ``deep`` minus ``shallow``, on the same resamples.
    gain: Estimate


class DistanceScores(Settings):
    """One metric of both models."""

    #: By distance in metres, nearest first. 0 is the unmodified image.
    by_distance: dict[float, PairedScores]
    #: The mean over the simulated distances.
    simulated: PairedScores
    #: ``simulated`` minus the unmodified image's scores.
    change: PairedScores


class DepthDistance(Settings):
    """The schema of ``distance.json``."""

    data: str
    image_count: int
    #: The shallow and the deep model.
    models: list[str]
    #: The labels of the attributes that the metrics average.
    attributes: list[str]
    auc: DistanceScores
    accuracy: DistanceScores


def build_depth_distance_conclusion(record: DepthDistance) -> Conclusion:
    (_, near), *_, (distance_m, far) = record.auc.by_distance.items()
    return render_conclusion(
        "depth_distance.conclusion",
        [render_section("depth_distance.bodies", record=record)],
        models=record.models,
        distance=distance_m,
        near=near,
        far=far,
        gain=record.auc.simulated.gain,
    )
