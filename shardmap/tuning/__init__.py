"""Checking, timing and tuning the kernels, and compiling for chips that are not here."""
