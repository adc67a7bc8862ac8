"""The steps that `mlp` and `gemm` share: arguments, schedules, chunks and collective matmuls."""
