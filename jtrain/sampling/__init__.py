"""Generating text on the device, and scoring it."""
