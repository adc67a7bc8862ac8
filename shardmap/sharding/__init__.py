"""From specs and sizes to the collectives that reshard each array. No arrays and no devices."""
