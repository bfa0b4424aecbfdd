"""Keeping torch's threads from spinning against other programs. Importing this must come before importing torch.

After each parallel operation an OpenMP thread spins for milliseconds, waiting for the next. On a busy machine it spends
its whole time slice on that while the thread that it waits for has no core. The spin set here still bridges the gap
between two operations. The runtimes read these variables once, when they load, and the user's own settings win.
"""

import os

if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")  # GNU's runtime, on Linux
    os.environ.setdefault("KMP_BLOCKTIME", "0")  # LLVM's and Intel's, in milliseconds
