"""Triton's own launcher on XLA's buffers, with stand-ins for torch and for the GPU."""

import contextlib
import ctypes
import sys
import types

import jax
import numpy as np
import pytest
from test_kernels import SMALL, check_fused

from shardmap.kernels.hardware import CHIPS
from shardmap.kernels.triton import backend


def writable(buffer):
    """A view, as `torch.from_dlpack` gives."""
    array = np.asarray(buffer)
    memory = (ctypes.c_char * array.nbytes).from_address(array.ctypes.data)
    return np.frombuffer(memory, array.dtype).reshape(array.shape)


@pytest.mark.parametrize("form", ["fused", "pair"])
def test_triton_without_jax_triton(form, monkeypatch):
    from shardmap.kernels import gemm_triton
    from shardmap.kernels.interpret.triton_private import interpret

    kernel, versions = gemm_triton.shardmap_gemm, []

    class Launcher:
        def __getitem__(self, grid):
            def launch(*, num_warps, num_stages, enable_fp_fusion, ptx_version, **arguments):
                versions.append(ptx_version)
                arrays = {name: arguments.pop(name) for name in ("inputs", *backend.FRESH)}
                interpret(kernel, grid[0], arrays, arguments)

            return launch

    torch = types.SimpleNamespace(from_dlpack=writable, Tensor=np.ndarray)
    monkeypatch.setitem(sys.modules, "torch", torch)
    monkeypatch.setattr(gemm_triton, "shardmap_gemm", Launcher())
    monkeypatch.setattr(backend, "has_jax_triton", lambda: False)
    monkeypatch.setattr(backend, "_on_stream", lambda *_: contextlib.nullcontext())
    triton = backend.TritonBackend(device=CHIPS["h100"].device)
    check_fused(lambda p: triton(p, SMALL["triton"]), "bfloat16", 40, 72, 80, form=form)
    jax.effects_barrier()
    assert versions == [80, 80]
