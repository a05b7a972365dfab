"""Errors that a user can cause. Each message gives the cause and the fix on one line."""

import re

from pydantic import ValidationError


class SoftbioError(Exception):
    """Base class of every error that a user can cause."""


class PictureError(SoftbioError):
    """An image cannot be read, or is outside the documented limits."""


class VideoError(SoftbioError):
    """A video cannot be read, or is outside the documented limits."""


class ModelError(SoftbioError):
    """A model is missing, damaged or incompatible with the request."""


class DetectorError(ModelError):
    """The person detector cannot be downloaded or loaded."""


class BackboneError(ModelError):
    """A backbone cannot be built, or its pretrained weights cannot be downloaded."""


class DataError(SoftbioError):
    """A data set is missing, incomplete or malformed."""


class RecipeError(SoftbioError):
    """A training recipe or run cannot be used as given."""


class UnknownAttributeError(SoftbioError, KeyError):
    """A model has no attribute of that name."""

    __str__ = Exception.__str__


def summarise_error(error: Exception) -> str:
    """Reduce a library's ``error`` to one line, for use inside a ``SoftbioError`` message."""
    if isinstance(error, ValidationError):
        first_error = error.errors()[0]
        message = first_error["msg"].removeprefix("Value error, ")
        location = ".".join(map(str, first_error["loc"]))
        return f"{location}: {message}" if location else message
    message = re.sub(r"^\[Errno -?\d+\] ", "", str(error).strip())
    return message.partition("\n")[0].rstrip(".:") or type(error).__name__
