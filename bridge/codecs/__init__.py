"""Turns a value into buffers and a description, and back. `registry` lists the codecs."""
