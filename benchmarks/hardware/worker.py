"""The process in which one step runs: `python -m benchmarks.hardware.worker module:function`."""

import faulthandler
import pkgutil
import sys

from benchmarks.hardware.recorder import Recorder

# Shortly before the step is killed, every thread's stack goes to the log, to show where it hangs.
STACK_DUMP_LEAD_SECONDS = 1.0


def main(target: str) -> None:
    recorder = Recorder.from_environment()
    faulthandler.enable()
    seconds_to_dump = recorder.seconds_left() - STACK_DUMP_LEAD_SECONDS
    if seconds_to_dump > 0:
        faulthandler.dump_traceback_later(seconds_to_dump)
    step = pkgutil.resolve_name(target)
    step(recorder)


if __name__ == "__main__":
    main(sys.argv[1])
