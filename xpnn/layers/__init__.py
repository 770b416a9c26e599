"""Layers. Each is written once, against `Ops`, and names no device."""
