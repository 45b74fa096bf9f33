"""Writes the files that repeat facts from `bridge`. Run `python -m codegen` after changing one."""
