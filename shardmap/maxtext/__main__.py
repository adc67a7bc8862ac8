"""`python -m shardmap.maxtext MODULE [ARGUMENTS]` is `python -m MODULE [ARGUMENTS]`, patched."""

import runpy
import sys

from . import patch


def main() -> None:
    if len(sys.argv) < 2 or not all(map(str.isidentifier, sys.argv[1].split("."))):
        sys.exit(
            "Name the module to run, then its arguments, as in\n  python -m shardmap.maxtext "
            "maxtext.trainers.pre_train.train model_name=llama3-8b ..."
        )
    del sys.argv[0]
    with patch() as patched:
        try:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        finally:
            print(patched, file=sys.stderr)


if __name__ == "__main__":
    main()
