"""Decoding and augmenting images. OpenCV, Pillow and simplejpeg are loaded on first use."""
