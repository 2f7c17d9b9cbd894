"""Decoding images, keeping them resized, and reusing their memory."""
