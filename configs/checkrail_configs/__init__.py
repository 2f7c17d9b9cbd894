"""Configs that ship with checkrail. Hydra needs this file to search the folder."""
