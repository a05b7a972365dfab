"""The settings that determine which people are detected in an image.

Scores are on the scale of DETR and MTCNN. Lengths are in image pixels, unless stated otherwise.
``benchmarks/photos.py`` and ``benchmarks/mosaics.py`` measure the effect of a change.
"""

# Person detection

#: A detection below this score is discarded. Above it, it can trigger a finer pass.
MIN_CANDIDATE_SCORE = 0.5
#: A detection from this score is reported as a person.
MIN_CONFIDENT_SCORE = 0.9
#: A detection from this score needs neither a finer pass nor the verifier.
MIN_CERTAIN_SCORE = 0.98
#: A shorter person has too little detail to describe.
MIN_HEIGHT = 32
#: The ratio of width to height of a tile.
TILE_ASPECT = 4 / 3
#: The width of the detector's input for a tile. Other shapes get the same area.
INPUT_SIDE = 640
#: A small image is enlarged by at most this factor for the detector.
MAX_UPSCALE = 2
#: Boxes are inaccurate beyond this ratio of width to height, so a wider image is split.
MAX_ASPECT = 2.2
#: The minimum ratio of height to width of a standing person, and so of a pedestrian crop.
MIN_STANDING_ASPECT = 1.5
#: A detection that covers this fraction of the image is its main subject.
MIN_MAIN_SUBJECT_FRACTION = 0.1

# Crop or scene

#: A taller image is a scene.
MAX_CROP_HEIGHT = 640
#: An image of up to this height is too small to be a scene.
MAX_SMALL_CROP_HEIGHT = 200
#: From this ratio of height to width, an image has room for only one full-height person.
MIN_TIGHT_CROP_ASPECT = 1.8
#: The person in a crop spans at least this fraction of its height.
MIN_CROP_PERSON_FRACTION = 0.45

# Tiling

#: A person under this height, in pixels of the detector's input, triggers a finer pass.
SMALL_HEIGHT = 40
#: ``SMALL_HEIGHT`` is multiplied by this for an uncertain person, or in a crowded pass.
UNCERTAIN_HEIGHT_FACTOR = 3
#: A pass with this many candidates is crowded.
MIN_CROWD_COUNT = 14
#: So is a pass with this many candidates under ``MIN_CERTAIN_SCORE``.
MIN_UNCERTAIN_COUNT = 5
#: The maximum longer side of the finest tiles.
MAX_TILE_SIDE = 900
#: The minimum ratio of consecutive tile sizes.
MIN_ZOOM = 1.7
#: The maximum ratio of consecutive tile sizes.
MAX_ZOOM = 3.0
#: The minimum fraction by which neighbouring tiles overlap.
MIN_OVERLAP = 0.2
#: A tile, row or column is blank if the range of its values is at most this.
MAX_BLANK_RANGE = 12
#: Blank borders are removed if the rest is under this fraction of the image.
MAX_CONTENT_FRACTION = 0.7
#: Two boxes above this IoU show one person, unless one pass is certain of both.
DUPLICATE_IOU = 0.5
#: Two boxes are duplicates if their intersection is this fraction of the smaller one, when they
#: come from different passes, or of their union, when they come from one.
DUPLICATE_FRACTION = 0.7

# Faces

#: MTCNN scores the back of a head at up to about 0.8.
MIN_FACE_SCORE = 0.9
#: A face from this score counts as a person, even without a detected body.
MIN_CERTAIN_FACE_SCORE = 0.99
#: The minimum face height for an age estimate.
MIN_FACE_HEIGHT = 16
#: The minimum face height for other attributes. Smaller faces never affect who is detected.
MIN_DETAILED_FACE_HEIGHT = 32
#: A search starts at this fraction of the minimum face height, since MTCNN's boxes are loose.
FACE_SEARCH_FRACTION = 0.75
#: The minimum height of a standing person, in face heights.
MIN_BODY_TO_FACE_RATIO = 5
#: The maximum longer side of a person's box, or of a close-up image, in face heights.
MAX_BODY_TO_FACE_RATIO = 11
#: The maximum longer side of an image of distant people, in face heights.
MAX_IMAGE_TO_FACE_RATIO = 110
#: The top fraction of a standing person's box that contains the face.
HEAD_FRACTION = 0.3
#: The margin around a head region, as a fraction of the longer side of the person's box.
HEAD_MARGIN_FRACTION = 0.04

# Rotation

#: An image is a portrait if its longer side is at most this many face heights.
MAX_PORTRAIT_TO_FACE_RATIO = 7
#: The log odds by which a portrait's rotated face must exceed its best unrotated one.
MIN_ROTATION_MARGIN = 2.0
#: Any other image is rotated only if that makes this many more people stand.
MIN_STANDING_COUNT = 3
