"""Decoding images, and keeping them resized."""
