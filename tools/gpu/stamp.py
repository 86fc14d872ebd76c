"""`make stamp`: notes the commit in a file, for a copy of the checkout that will have no `.git`."""

import sys

from perf import PerfError
from perf.timing import commit

if __name__ == "__main__":
    try:
        stamp = commit.write_stamp()
    except PerfError as error:
        sys.exit(f"make stamp: {error}")
    print(f"Wrote {commit.STAMP}: commit {stamp.commit}, fingerprint {stamp.fingerprint}")
