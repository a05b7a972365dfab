"""SigLIP 2 (Tschannen et al., 2025), the teacher's frozen image and text encoder."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from softbio.imaging.preprocess import Preprocessing
from softbio.imaging.read import Pixels
from softbio.models.device import get_default_device, has_fast_bfloat16
from softbio.models.siglip import (
    INPUT_SIZE,
    NORMALISATION,
    SIGLIP,
    SIGLIP_REVISION,
    ImageEncoder,
    wrap_download_errors,
)
from softbio.progress import show_progress
from softbio.training.image_cache import save_array

_BATCH_SIZE = 32
_TEXT_LENGTH = 64
_INPUT = Preprocessing(height=INPUT_SIZE, width=INPUT_SIZE, fit="stretch", **NORMALISATION)


class Siglip:
    """Embeds images and prompts. Each tower is loaded on first use."""

    def __init__(self) -> None:
        self.device = get_default_device()
        self.dtype = torch.bfloat16 if has_fast_bfloat16() else torch.float32

    def embed_prompts(self, prompts: Sequence[str]) -> torch.Tensor:
        """Return a unit vector per prompt."""
        network, tokenizer = self._text_encoder
        # It was trained on lower-case text that is padded to this length.
        ids = tokenizer(
            [prompt.lower() for prompt in prompts],
            padding="max_length",
            truncation=True,
            max_length=_TEXT_LENGTH,
            return_tensors="pt",
        ).input_ids
        with torch.no_grad():
            pooled = network(ids.to(self.device)).pooler_output
        return functional.normalize(pooled.float().cpu(), dim=-1)

    def embed_images(self, images: Sequence[Pixels]) -> torch.Tensor:
        """Return N x (1 + patches) x D: for each of ``images``, the pooled and patch embeddings."""
        batch = _INPUT.to_input(np.stack(list(map(_INPUT.to_canvas, images))), self.device)
        with torch.no_grad():
            embeddings = self._image_encoder(batch)
        return torch.cat([embeddings.pooled[:, None], embeddings.tokens], 1).half().cpu()

    def embed_to_cache(
        self, keys: Sequence[str], read_image: Callable[[int], Pixels], cache_directory: Path
    ) -> list[Path]:
        """Return the cache path of each image's ``embed_images`` output, computing missing ones.

        ``keys`` are digests of the images' content, so an interrupted run resumes and runs can
        share a cache. ``read_image`` takes an index into them.
        """
        paths = [cache_directory / SIGLIP.replace("/", "--") / f"{key}.npy" for key in keys]
        missing = {path: index for index, path in enumerate(paths) if not path.exists()}
        for batch in batched(show_progress(missing, "Embedding", unit="image"), _BATCH_SIZE):
            embeddings = self.embed_images([read_image(missing[path]) for path in batch])
            for path, tokens in zip(batch, embeddings, strict=True):
                save_array(path, tokens.numpy())
        return paths

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        return ImageEncoder().to(self.device, self.dtype).eval()

    @cached_property
    def _text_encoder(self) -> tuple[Any, Any]:
        from transformers import AutoTokenizer, SiglipTextModel

        with wrap_download_errors():
            network = SiglipTextModel.from_pretrained(
                SIGLIP, revision=SIGLIP_REVISION, dtype=self.dtype
            )
            return network.to(self.device).eval(), AutoTokenizer.from_pretrained(
                SIGLIP, revision=SIGLIP_REVISION
            )
