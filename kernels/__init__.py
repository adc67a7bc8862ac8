"""Matmuls with fused epilogues, on one device's arrays. Nothing in this package knows of meshes.

`epilogues` describes a matmul as a `spec.Problem`. `dispatch` picks the `backend.Backend` that
runs it, for a chip of `hardware`.
"""
