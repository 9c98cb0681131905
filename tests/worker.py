"""`python -m tests.worker LOG HANG_AT FLAGS...`: a run that logs its evaluations, and may hang in one."""

import sys
import time
from pathlib import Path

from vitprune.cli import main
from vitprune.outputs import shared_study
from vitprune.pruning.judge import Judge
from vitprune.stages import workers

if __name__ == "__main__":
    log, hang_at, real, begun = Path(sys.argv[1]), int(sys.argv[2]), Judge.score, []

    def score(judge, plan, rival=None):
        begun.append(plan)
        if len(begun) == hang_at:
            log.with_suffix(".hung").write_text(str(plan))
            time.sleep(600)
        result = real(judge, plan, rival)
        with log.open("a") as file:
            print(plan, file=file)
        return result

    Judge.score = score
    shared_study.BEAT_SECONDS, shared_study.DEAD_AFTER_SECONDS, workers.POLL_SECONDS = 0.2, 3.0, 0.1
    sys.exit(main(sys.argv[3:]))
