"""Zero-shot labelling of a directory of crops from text prompts."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import torch

from softbio.data.custom import is_reserved
from softbio.errors import PictureError, SoftbioError
from softbio.files import to_relative_path
from softbio.imaging.read import Pixels, read_image
from softbio.inference.cropping import crop_main_subject
from softbio.known_attributes import normalise_name
from softbio.sensitive import find_sensitive_topic
from softbio.training.teacher import prompt_scoring
from softbio.training.teacher.siglip import Siglip

_BATCH_SIZE = 16
# Exactly 0 and 1 are reserved for human annotations.
_PROBABILITY_RANGE = (0.001, 0.999)


def parse_prompts(attributes: Sequence[str]) -> dict[str, str]:
    """Parse ``attributes``, each "name=prompt" or a bare name. Reject protected traits."""
    prompts: dict[str, str] = {}
    for text in attributes:
        name, separator, prompt = (part.strip() for part in text.partition("="))
        if not name[:1].isalnum() or (separator and not prompt):
            raise SoftbioError(
                f'Invalid attribute {text!r}. Expected name=prompt, such as "helmet=a hard hat".'
            )
        if topic := find_sensitive_topic(name) or find_sensitive_topic(prompt):
            raise SoftbioError(
                f"{text!r} is about {topic}, which softbio does not label. "
                "Describe something that is worn or carried."
            )
        if is_reserved(name) or normalise_name(name) in map(normalise_name, prompts):
            raise SoftbioError(
                f"Attribute name {name!r} conflicts with another column. Choose another name."
            )
        prompts[name] = prompt or name.replace("_", " ")
    return prompts


def score_images(
    files: Sequence[Path], prompts: Mapping[str, str]
) -> Iterator[list[list[float] | str]]:
    """Yield by batch the scores of ``prompts`` for the main subject of each of ``files``.

    An image that is unreadable or shows nobody has an error message instead.
    """
    siglip = Siglip()
    directions = torch.stack(
        [
            prompt_scoring.compute_prompt_direction(
                siglip,
                [f"a photo of a person with {prompt}", f"a person wearing {prompt}"],
                ["a photo of a person"],
            )
            for prompt in prompts.values()
        ]
    )

    for batch in batched(files, _BATCH_SIZE):
        images: dict[Path, Pixels] = {}
        results: dict[Path, list[float] | str] = {}
        for file in batch:
            try:
                images[file] = crop_main_subject(read_image(file)).crops[None]
            except PictureError as error:
                results[file] = str(error)
        if images:
            embeddings = siglip.embed_images(list(images.values()))[:, 0]
            scores = prompt_scoring.compute_prompt_scores(embeddings, directions)
            results.update(zip(images, scores.tolist(), strict=True))
        yield [results[file] for file in batch]


def estimate_labels(scores: Mapping[Path, Sequence[float]]) -> dict[Path, np.ndarray]:
    """Convert each image's ``scores`` to probabilities, which depend on all images' scores."""
    score_columns = np.array(list(scores.values()), np.float32).T
    columns = [prompt_scoring.estimate_probabilities(column) for column in score_columns]
    return dict(zip(scores, np.stack(columns, 1).clip(*_PROBABILITY_RANGE), strict=True))


def write_labels(
    labels: Mapping[Path, np.ndarray], names: Sequence[str], output_path: Path
) -> None:
    """Write ``labels`` as a CSV file for ``softbio train``, with paths relative to the file."""
    with output_path.open("w", encoding="utf-8", newline="") as stream:
        writer = csv.writer(stream)
        writer.writerow(["file", *names])
        for file, row in labels.items():
            directory = output_path.parent.resolve()
            path = to_relative_path(file.parent.resolve() / file.name, directory).as_posix()
            # "./" keeps a spreadsheet from taking a name for a formula.
            cell = path if path[0].isalnum() or path[0] == "/" else f"./{path}"
            writer.writerow([cell, *(f"{probability:.3f}" for probability in row)])
