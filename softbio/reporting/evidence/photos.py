"""Evidence section for the photo study."""

from softbio.reporting.evidence.records import PhotoScores
from softbio.reporting.evidence.rendering import render_section
from softbio.reporting.evidence.section import Section, format_estimate

GARMENT_AUC = "CCP: mean AUC of nine garments"
PEAK_ON_GARMENT = "CCP: peak on the garment"


def build_photos_section(photos: PhotoScores) -> Section:
    aucs, peaks = photos.metrics[GARMENT_AUC], photos.metrics[PEAK_ON_GARMENT]
    cells = {
        metric: [format_estimate(row[name].estimate) if name in row else "-" for name in aucs]
        for metric, row in photos.metrics.items()
    }
    return render_section("trust.photos", photos=photos, aucs=aucs, peaks=peaks, cells=cells)
