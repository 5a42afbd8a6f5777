"""`torchrun --nproc-per-node 2 -m batchspool.trainer [CONFIG] ...` is `batchspool train` on each rank."""

import sys

from ..cli import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
