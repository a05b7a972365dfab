"""Embed images in HTML as data URLs, so that no other client can request them."""

import base64
import io
from html import escape

from PIL import Image

from softbio.imaging.read import Pixels


def to_data_url(image: Image.Image, image_format: str = "jpeg") -> str:
    buffer = io.BytesIO()
    image.save(buffer, image_format, quality=90)
    return f"data:image/{image_format};base64,{base64.b64encode(buffer.getvalue()).decode()}"


def render_image_tag(pixels: Pixels, description: str) -> str:
    return f'<img src="{to_data_url(Image.fromarray(pixels))}" alt="{escape(description)}">'
