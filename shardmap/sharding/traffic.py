"""The one measure of traffic that plans and compiled programs are both counted in."""


def bytes_sent(kind: str, operand_bytes: int, devices: int) -> int:
    """What one device sends in a collective over a ring of `devices`, given its operand's size."""
    if kind == "all-gather":
        return operand_bytes * (devices - 1)
    if kind in ("reduce-scatter", "all-to-all", "ragged-all-to-all"):
        return operand_bytes * (devices - 1) // devices
    if kind == "all-reduce":
        return 2 * operand_bytes * (devices - 1) // devices
    return operand_bytes
