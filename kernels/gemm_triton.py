"""The Triton kernel: one tiled GEMM, whose epilogue makes it `matmul` or a gate/up kernel.

It calls only `tl.sum` and builtins, since the interpreter cannot call Triton's other helpers.
"""

import triton
import triton.language as tl


@triton.jit
def shardmap_gemm(
    inputs: tl.tuple,
    out_0: tl.tensor,
    out_1: tl.tensor,
    out_2: tl.tensor,
    out_3: tl.tensor,
    M: tl.constexpr,
    K: tl.constexpr,
    N: tl.constexpr,
    B: tl.constexpr,
    BIAS: tl.constexpr,
    AUX_INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ROW_INPUTS: tl.constexpr,
    ROW_SUMS: tl.constexpr,
    TABLES: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    IN_PLACE: tl.constexpr,
    TRANSPOSE_A: tl.constexpr,
    TRANSPOSE_B: tl.constexpr,
    EPILOGUE: tl.constexpr,
    PRECISION: tl.constexpr,
    OFFSET: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    BAND: tl.constexpr,
    PROGRAMS: tl.constexpr,
) -> None:
    """`OUTPUTS = EPILOGUE(a @ B + BIAS, AUX_INPUTS)`, where `a` is the first of `inputs`.

    The other four list their parts. A part is its array's place among the pointers, its first
    column in that array, the array's row stride, and its stride between groups. ROW_INPUTS,
    ROW_SUMS and TABLES, the two arrays of a `Groups`, list places alone. An output may be one of
    `inputs`, and those of `out_0` to `out_3` that are not needed are None. With fewer PROGRAMS than
    tiles, each program walks several.
    """
    ptrs = inputs
    if out_0 is not None:
        ptrs += (out_0,)
    if out_1 is not None:
        ptrs += (out_1,)
    if out_2 is not None:
        ptrs += (out_2,)
    if out_3 is not None:
        ptrs += (out_3,)
    ROWS: tl.constexpr = (M + TILE_M - 1) // TILE_M
    COLUMNS: tl.constexpr = (N + TILE_N - 1) // TILE_N
    GATED: tl.constexpr = len(B) == 2
    HALVES: tl.constexpr = 2 if len(B) == 1 and len(AUX_INPUTS) > 0 and TILE_N >= 64 else 1
    WIDTH: tl.constexpr = TILE_N // HALVES
    A_ROW: tl.constexpr = 1 if TRANSPOSE_A else K
    A_DEPTH: tl.constexpr = M if TRANSPOSE_A else 1
    B_DEPTH: tl.constexpr = 1 if TRANSPOSE_B else B[0][2]
    B_COLUMN: tl.constexpr = B[0][2] if TRANSPOSE_B else 1

    BY_ROWS: tl.constexpr = GROUPS > 0 and not TRANSPOSE_A
    BY_DEPTH: tl.constexpr = GROUPS > 0 and TRANSPOSE_A
    used_rows = ROWS
    if BY_ROWS:
        used_rows = tl.load(ptrs[TABLES[0]] + GROUPS) // TILE_M

    for index in tl.range(
        tl.program_id(0), used_rows * COLUMNS * (GROUPS if BY_DEPTH else 1), PROGRAMS
    ):
        tile, group, first_depth, last_depth = index, 0, 0, K
        if BY_DEPTH:
            tile, group = index % (ROWS * COLUMNS), index // (ROWS * COLUMNS)
            first_depth = tl.load(ptrs[TABLES[0]] + group)
            last_depth = tl.load(ptrs[TABLES[0]] + group + 1)
        # Tiles go down BAND rows before they go across, so that neighbours share operands in L2.
        first_row = tile // (BAND * COLUMNS) * BAND
        height = tl.minimum(used_rows - first_row, BAND)
        inside = tile % (BAND * COLUMNS)
        if BY_ROWS:
            group = tl.load(ptrs[TABLES[1]] + (first_row + inside % height) // (BLOCK // TILE_M))
        if GROUPS > 0:
            group = tl.cast(group, OFFSET)
        rows = ((first_row + inside % height) * TILE_M + tl.arange(0, TILE_M)).to(OFFSET)[:, None]
        first_column = inside // height * TILE_N
        columns = (first_column + tl.arange(0, TILE_N)).to(OFFSET)[None, :]
        # A mask folds away where the tile divides the size.
        in_rows = (rows < M) | (M % TILE_M == 0)
        in_columns = (columns < N) | (N % TILE_N == 0)

        gate = tl.full((TILE_M, TILE_N), 0, tl.float32)
        up = gate
        for start in range(first_depth, last_depth, TILE_K):
            depths = (start + tl.arange(0, TILE_K)).to(OFFSET)
            in_depth = (depths < K) | (K % TILE_K == 0)
            a_ptrs = ptrs[0] + rows * A_ROW + depths[None, :] * A_DEPTH
            a = tl.load(a_ptrs, in_rows & in_depth[None, :], 0.0)
            b_offsets = group * B[0][3] + depths[:, None] * B_DEPTH + columns * B_COLUMN
            in_b = in_depth[:, None] & in_columns
            b = tl.load(ptrs[B[0][0]] + b_offsets, in_b, 0.0)
            gate = tl.dot(a, b, gate, input_precision=PRECISION)
            if GATED:
                b = tl.load(ptrs[B[1][0]] + (b_offsets + B[1][1]), in_b, 0.0)
                up = tl.dot(a, b, up, input_precision=PRECISION)

        row_sum = tl.full((TILE_M, 1), 0, tl.float32)
        # The epilogue can take the tile in two halves, which halves the registers that it needs.
        for half in tl.static_range(HALVES):
            accumulators = (gate, up)
            if HALVES == 2:
                halves = tl.split(tl.permute(tl.reshape(gate, (TILE_M, 2, WIDTH)), (0, 2, 1)))
                accumulators = (halves[half],)
            at = (first_column + half * WIDTH + tl.arange(0, WIDTH)).to(OFFSET)[None, :]
            in_width = (at < N) | (N % TILE_N == 0)
            valid = in_rows & in_width

            tiles = ()
            for i in tl.static_range(len(B)):
                value = accumulators[i]
                if len(BIAS) > 0:
                    shift = group * BIAS[i][3] + BIAS[i][1]
                    value += tl.load(ptrs[BIAS[i][0]] + (at + shift), in_width, 0.0)
                tiles += (value,)
            for i in tl.static_range(len(AUX_INPUTS)):
                offsets = group * AUX_INPUTS[i][3] + rows * AUX_INPUTS[i][2] + at + AUX_INPUTS[i][1]
                tiles += (tl.load(ptrs[AUX_INPUTS[i][0]] + offsets, valid, 0.0).to(tl.float32),)
            for i in tl.static_range(len(ROW_INPUTS)):
                tiles += (tl.load(ptrs[ROW_INPUTS[i]] + rows),)
            results = EPILOGUE(tiles)
            if len(ROW_SUMS) > 0:
                row_sum += tl.sum(tl.where(valid, results[len(OUTPUTS)], 0.0), 1, keep_dims=True)
            if IN_PLACE:
                tl.debug_barrier()  # The thread that writes an element may not be its reader.
            for i in tl.static_range(len(OUTPUTS)):
                offsets = group * OUTPUTS[i][3] + rows * OUTPUTS[i][2] + at + OUTPUTS[i][1]
                tl.store(ptrs[OUTPUTS[i][0]] + offsets, results[i], valid)
        if len(ROW_SUMS) > 0:
            tl.store(ptrs[ROW_SUMS[0]] + (first_column // TILE_N * M + rows), row_sum)
