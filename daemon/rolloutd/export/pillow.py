"""Pillow's modules, or an error that says how to get them."""

from rolloutd.errors import UsageError

try:
    from PIL import Image, ImageDraw, ImageFont
except ImportError as error:
    raise UsageError(f"writing pictures needs Pillow ({error}); run `pip install 'rolloutd[video]'`") from error

__all__ = ["Image", "ImageDraw", "ImageFont"]
