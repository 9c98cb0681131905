"""BoundaryDPT's own search: MAP enumeration says how many of each kind go, and learned scores say which."""

from vitprune.agents.base import Searcher
from vitprune.core.plan import Floats
from vitprune.core.progress import Deadline
from vitprune.predictor.sites.lattice import LatticeProblem, learn_ranking
from vitprune.predictor.sites.problem import SiteProblem

# The ranking is learned only once, so it gets the time of the later rounds as well.
STEP_TWO_FACTOR = 3


class MapEnumeration(Searcher):
    problem_type = SiteProblem
    _ranking: Floats | None = None

    def search(self, deadline: Deadline) -> None:
        if not isinstance(self.problem, LatticeProblem):
            if self._ranking is None:
                self._ranking = learn_ranking(
                    self.problem, Deadline.after(STEP_TWO_FACTOR * deadline.seconds_left)
                )
            self.problem = LatticeProblem.of(self.problem, self._ranking)
        self.add(self.problem.points().reshape(-1, self.problem.steps))
